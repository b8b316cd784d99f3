"""What a 16-bit kernel does inside, where that is more than to compute in fp32 and round once."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, operand


class Holds(enum.Flag):
    """What a kernel keeps in 16 bits on the way to its result. The safety rules ask."""

    NOTHING = 0
    RUNNING_SUM = enum.auto()
    """A total that so many terms are added to in turn that late ones can be lost."""
    SUM_OF_A_MEAN = enum.auto()
    """The sum behind a mean, which can overflow though the mean would not."""
    SQUARES = enum.auto()
    """Or other powers of its terms."""
    VARIANCE = enum.auto()
    INVERSE_DEVIATION = enum.auto()
    """A norm's ``1 / sqrt(variance + epsilon)``."""
    EVERY_STEP = enum.auto()
    """Each value of the op's decomposition, which is then how it is emulated."""


@dataclass(frozen=True)
class Kernel:
    """What a formula is given. It builds in fp32, and says by the builder where 16 bits round."""

    node: ir.Node
    dtype: ir.DataType
    wide: Builder
    low: Builder
    """Rounds each float result and constant."""
    dither: Tensor
    """A factor near 1. A formula that makes up its errors draws others for another factor."""

    def operand(self, index: int) -> Tensor:
        """With operators that round."""
        value = operand(self.node, index)
        assert value is not None
        return self.low.wrap(value)

    def optional(self, index: int) -> Tensor | None:
        return None if operand(self.node, index) is None else self.operand(index)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def exactly(self, *operands: Any) -> Tensor:
        """The node's own op in fp32, on its own operands or on these."""
        node = self.node
        inputs = [item.value if isinstance(item, Tensor) else item for item in operands]
        copy = ir.Node(node.domain, node.op_type, inputs or node.inputs, node.attributes.values())
        self.wide.add(copy)
        copy.outputs[0].type = node.outputs[0].type
        return self.wide.wrap(copy.outputs[0])

    def round(self, x: Tensor) -> Tensor:
        """With operators that round."""
        return self.low.wrap(self.wide.wrap(x).cast(self.dtype).cast(x.dtype))


Formula = Callable[[Kernel], Tensor]
"""A node's first result as its kernel computes it, short of the last rounding."""


@dataclass(frozen=True)
class Arithmetic:
    formula: Formula | None = None
    holds: Holds = Holds.NOTHING
    constants: Mapping[str, float] = field(default_factory=dict)
    """Settings that the kernel rounds to 16 bits, such as a mean's divisor, by their names."""
    is_on_host: bool = False
    """The provider leaves the node to the CPU, which widens it again."""


IN_FP32 = Arithmetic()
