"""What the rest of ampc may ask of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from ampc.graph.schemas import Signature
from ampc.targets.arithmetic import IN_FP32, Arithmetic
from ampc.targets.fusions import Fusion
from ampc.targets.kernels import KernelTable
from ampc.targets.releases import FIRST_WITH_RUNTIME_OPS


@dataclass(frozen=True)
class OpsetPolicy:
    newest: int | None = None
    """The newest that the runtime loads."""
    raises_to_fuse: bool = False
    """Whether a fused op is worth a newer opset. An unknown runtime may not load that."""
    complete: int = 21
    """The newest at which no op has lost its kernel. A step is built at it."""
    bfloat16_products: int = 22
    """The first at which every product and convolution takes bf16."""
    bound: int | None = None
    """The user's ``max_opset``."""

    def allows(self, opset: int) -> bool:
        return self.bound is None or opset <= self.bound

    @property
    def allows_runtime_ops(self) -> bool:
        """Whether every ONNX Runtime of that opset has its own ops, in the forms that ampc uses."""
        return self.allows(FIRST_WITH_RUNTIME_OPS)


@dataclass(frozen=True)
class Limits:
    """Sizes past which a kernel fails, or does hidden work. None means that there is none."""

    uneven_split_pieces: int | None = None
    """Past this, each run uploads one integer for each position of the axis."""
    uneven_concat_pieces: int | None = None
    """Likewise."""
    even_split_pieces: int | None = None
    """Past this, each run uploads the pieces' addresses."""
    split_pieces: int | None = None
    """Past this, a Split fails."""
    gathered_elements: int | None = None
    """Past this, a Gather's result is wrong."""
    exactly_counted: int | None = None
    """Past this many elements, a Gather or a Pad can leave its last few unwritten."""
    scatters_add: bool = True
    """If not, a scatter that adds takes work that grows with the square of its length."""


@dataclass(frozen=True)
class Costs:
    launch: int = 2**20
    """A kernel launch takes about as long as moving this many bytes."""


@dataclass(frozen=True)
class AttentionPolicy:
    ops: tuple[str, ...] = ("Attention",)
    """What attention may be fused into. The first that suits it is taken, or else the last."""
    bfloat16_ops: tuple[str, ...] | None = None
    """If they differ."""
    head_multiple: int = 8
    """Of a head's features. The ops have no fused kernel for other sizes."""
    smallest_head: int = 8
    largest_head: int = 1024
    is_by_head: bool = False
    """Whether the standard op takes only operands with an axis for the heads, and no cache."""
    misaligns_masks: bool = False
    """Whether MultiHeadAttention fails on a mask whose queries are aligned and keys are not."""
    value_padding: int = 0
    """Zeros for each head of the values, to keep MultiHeadAttention off a kernel that is wrong."""

    def ops_for(self, dtype: ir.DataType) -> tuple[str, ...]:
        return (self.bfloat16_ops if dtype == ir.DataType.BFLOAT16 else None) or self.ops

    def takes_head(self, features: int) -> bool:
        return (
            features % self.head_multiple == 0
            and self.smallest_head <= features <= self.largest_head
        )


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    device: str | None = None
    """The device that runs its real kernels. With none, ``auto`` emulates it."""
    low_types: tuple[str, ...] = ("float16", "bfloat16")
    kernels: KernelTable | None = None
    """None allows whatever the schemas do."""
    falls_back: bool = True
    """Whether a node that it has no kernel for runs on the CPU. If not, the model is refused."""
    quirk: Callable[[ir.Node, ir.DataType], str | None] = lambda node, dtype: None
    """Why a kernel that is in the table would not run this node in this type, fp32 included."""
    arithmetic: Callable[[ir.Node], Arithmetic] = lambda node: IN_FP32
    """What the node's kernel would compute in, if the node were 16-bit."""
    sums_products_in_fp32: bool = True
    """Where not, an fp16 product may need fp32 for its sums alone, and its weights stay 16-bit."""
    fuses_widened_factors: bool = False
    """Whether a matrix product of two tensors cast up to fp32 is a 16-bit kernel with fp32 sums."""
    fuses_quantized: bool = False
    """Whether it fuses a product with the DequantizeLinear of its weight, through any views."""
    fusions: tuple[Fusion, ...] = ()
    """Where two cannot both be kept whole, the earlier saves more."""
    attention: AttentionPolicy = AttentionPolicy()
    costs: Costs = Costs()
    opsets: OpsetPolicy = OpsetPolicy()
    limits: Limits = Limits()

    def within(self, max_opset: int | None) -> Target:
        bounded = replace(self.opsets, bound=max_opset)
        return self if max_opset is None else replace(self, opsets=bounded)

    def sums_in_fp32(self, dtype: ir.DataType) -> bool:
        """Of matrix products. No tensor core adds in bf16."""
        return self.sums_products_in_fp32 or dtype == ir.DataType.BFLOAT16

    def runs(self, op: str, signature: Signature, types: Mapping[str, str]) -> bool:
        """Whether some kernel takes these float types, by type variable."""
        if not all(signature.allows(variable, name) for variable, name in types.items()):
            return False
        return self.kernels is None or self.kernels.has(op, signature, types)
