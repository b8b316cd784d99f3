"""Which of a model's inputs and outputs become 16-bit. A cache's past and present share a type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ampc.graph.caches import Cache, find_caches, one_way_ends
from ampc.graph.query import element_type, name_of
from ampc.graph.tensors import FLOAT, LOW, dtype_name, largest, smallest_normal
from ampc.precision.ranges import Ranges
from ampc.support.errors import AmpcError, listing
from ampc.support.patterns import select


def named_ends(graph: ir.Graph, globs: Sequence[str], note: Callable[[str], None]) -> set[str]:
    """Those that the globs match, and the other half of each cache among them."""
    ends = {
        name_of(value)
        for value in (*graph.inputs, *graph.outputs)
        if isinstance(value.type, ir.TensorType) and element_type(value) in (FLOAT, *LOW)
    }
    chosen = select(globs, ends, "low_io", "float input or output")
    pairs = [(name_of(c.past), name_of(c.present)) for c in find_caches(graph)] if chosen else []
    halves = [name for pair in pairs if not chosen.isdisjoint(pair) for name in pair]
    if others := [name for name in halves if name not in chosen]:
        note(f"a cache's past and present have one type, so --low-io took {listing(others, 3)} too")
    return chosen.union(others)


def cache_ends(
    graph: ir.Graph,
    chosen: set[str],
    dtype: ir.DataType,
    ranges: Ranges | None,
    warn: Callable[[str], None],
) -> set[str]:
    """The past and present of each cache that is not yet ``chosen``, and that 16 bits can hold."""
    caches = find_caches(graph)
    groups: list[tuple[ir.Value, ...]] = [(cache.past, cache.present) for cache in caches]
    groups += [(value,) for value in one_way_ends(graph, caches)]
    if not groups:
        raise AmpcError(
            "low_cache found no cache: no input comes back as an output; "
            "--low-io GLOB makes inputs and outputs 16-bit by name"
        )
    pairs = [tuple(map(name_of, group)) for group in groups if element_type(group[0]) == FLOAT]
    pairs = [pair for pair in pairs if chosen.isdisjoint(pair)]
    misfits = {pair: why for pair in pairs if ranges and (why := _misfit(pair, dtype, ranges))}
    if misfits:
        first, why = next(iter(misfits.items()))
        warn(
            f"the cache stays fp32 for {listing((pair[0] for pair in misfits), 3)}, since "
            f"{first[-1]!r} {why} in {dtype_name(dtype)}; --dtype bfloat16 has fp32's range"
        )
    return {name for pair in pairs if pair not in misfits for name in pair}


def fp32_caches(graph: ir.Graph, chosen: set[str]) -> list[Cache]:
    caches = find_caches(graph)
    return [c for c in caches if element_type(c.past) == FLOAT and c.past.name not in chosen]


def _misfit(pair: tuple[str, ...], dtype: ir.DataType, ranges: Ranges) -> str | None:
    peak = max(ranges.peaks.get(name, 0.0) for name in pair)
    if peak * ranges.headroom > largest(dtype):
        return f"reaches {peak:.3g}, too near overflow"
    if ranges.rows is not None and not set(pair).isdisjoint(ranges.rows.at_risk(dtype)):
        return "overflows on some tokens"
    if 0 < peak < smallest_normal(dtype):
        return f"never exceeds {peak:.3g}, and would lose its digits"
    return None
