"""What is known of the entries of the small integer tensors that exporters compute shapes with."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.shapes.dims import Dims

CONTENTS = "ampc.contents"
"""In a computed value's ``meta``: its entries, flattened."""

LONGEST = 32
TRACKED = frozenset(
    dtype
    for dtype in ir.DataType
    if dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.bitwidth >= 8)
)


def flat_contents(value: ir.Value | None) -> Dims | None:
    """The entries of a small integer tensor of any rank, as far as they are known."""
    if value is None:
        return None
    tensor = value.const_value
    if tensor is None:
        found: Dims | None = value.meta.data.get(CONTENTS)
        return found
    if tensor.dtype in TRACKED and tensor.size <= LONGEST and not value.is_graph_input():
        return tuple(map(int, tensor.numpy().reshape(-1).tolist()))
    return None


def contents(value: ir.Value | None) -> Dims | None:
    """The entries of an integer scalar or short vector, as far as they are known."""
    is_flat = value is not None and (value.shape is None or len(value.shape) <= 1)
    return flat_contents(value) if is_flat else None


def known_ints(value: ir.Value | None) -> list[int] | None:
    entries = contents(value)
    if entries is None:
        return None
    numbers = [entry for entry in entries if isinstance(entry, int)]
    return numbers if len(numbers) == len(entries) else None
