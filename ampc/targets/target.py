"""What the rest of ampc may ask of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.schemas import Signature
from ampc.targets.arithmetic import IN_FP32, Arithmetic
from ampc.targets.fusions import Fusion
from ampc.targets.kernels import KernelTable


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
    largest_head: int = 1024

    def ops_for(self, dtype: ir.DataType) -> tuple[str, ...]:
        return (self.bfloat16_ops if dtype == ir.DataType.BFLOAT16 else None) or self.ops

    def takes_head(self, features: int) -> bool:
        return features % self.head_multiple == 0 and 0 < features <= self.largest_head


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    device: str | None = None
    """The device that runs its real kernels."""
    low_types: tuple[str, ...] = ("float16", "bfloat16")
    kernels: KernelTable | None = None
    """None allows whatever the schemas do."""
    quirk: Callable[[ir.Node, ir.DataType], str | None] = lambda node, dtype: None
    """Why a kernel that is in the table would not run this node in this type, fp32 included."""
    arithmetic: Callable[[ir.Node], Arithmetic] = lambda node: IN_FP32
    """What the node's kernel would compute in, if the node were 16-bit."""
    sums_products_in_fp32: bool = True
    """Where not, a product may need fp32 for its sums alone, and its weights stay 16-bit."""
    fusions: tuple[Fusion, ...] = ()
    """Where two cannot both be kept whole, the earlier saves more."""
    attention: AttentionPolicy = AttentionPolicy()
    costs: Costs = Costs()
    opsets: OpsetPolicy = OpsetPolicy()
    limits: Limits = Limits()

    def runs(self, op: str, signature: Signature, types: Mapping[str, str]) -> bool:
        """Whether some kernel takes these float types, by type variable."""
        if not all(signature.allows(variable, name) for variable, name in types.items()):
            return False
        return self.kernels is None or self.kernels.has(op, signature, types)
