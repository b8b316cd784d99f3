"""The memory that training with a step is expected to take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ampc.graph.memory import byte_count, working_bytes
from ampc.graph.query import name_of, own_values, values_by_name
from ampc.graph.shapes.dims import dims_of, follows_from_inputs
from ampc.graph.shapes.seen import Sizes
from ampc.graph.shapes.size import Size
from ampc.step.manifest import Manifest


def expected_peak(
    model: ir.Model, manifest: Manifest, shapes: Mapping[str, Sequence[int]]
) -> int | None:
    """Bytes on a GPU under a Trainer, for inputs of these shapes. None if they leave a size open.

    A Trainer holds the state and the exchange once, and runs the nodes in their written order.
    """
    graph, symbols = model.graph, dict[str, int]()
    for value in graph.inputs:
        for dim, size in zip(dims_of(value) or (), shapes.get(name_of(value), ()), strict=False):
            if type(dim) is Size:
                symbols.setdefault(str(dim), size)
    dims = {dim for value in own_values(graph) for dim in dims_of(value) or ()}
    needed = (dim.symbols() for dim in dims if type(dim) is Size and follows_from_inputs(dim))
    if any(name not in symbols for names in needed for name in names):
        return None
    named = values_by_name(graph)
    sizes = Sizes(symbols, stand_in=1)  # for one that depends on values, and may well be 0
    exchange = {named[name] for name in manifest.exchange.tensors}
    held = {*graph.inputs, *graph.initializers.values(), *exchange}
    placed = exchange | {named[name] for name in manifest.state.values()}
    return sum(byte_count(value, sizes) for value in held) + working_bytes(graph, sizes, placed)
