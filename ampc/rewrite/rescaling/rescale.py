"""Choosing the streams to rescale and their powers of two, and changing the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import prune, rename, scaled_constant, set_attribute
from ampc.graph.query import attribute, name_of, nodes, results
from ampc.graph.tensors import FLOAT, finite_peak, is_constant, largest, smallest_normal
from ampc.rewrite.journal import Entry, Journal
from ampc.rewrite.rescaling.laws import law_of
from ampc.rewrite.rescaling.streams import Stream, StreamFinder, is_foldable
from ampc.rewrite.rule import RESCALE

_ROOM = 32  # left above a rescaled stream if its small values allow, for inputs not yet seen
_MARGIN = 16  # between the largest number in a tensor and either end of the type's range
_LARGEST_SHIFT = 12  # what needs more is a mask, and would leave the rest no digits


Scaled = dict[str, tuple[str, float]]
"""For each new tensor: the one in the model as it was that it is a multiple of, and the factor."""
Shift = Callable[[Stream, ir.Value], int | str]
"""For a stream and its first large value: by how many bits to lower it, or why not to."""


def rescale(
    model: ir.Model,
    peaks: Mapping[str, float],
    dtype: ir.DataType,
    headroom: float,
    journal: Journal,
) -> Scaled:
    """Bring the streams that come within ``headroom`` of overflow into range, if norms end them."""
    least = largest(dtype) / headroom
    large = {name for name, peak in peaks.items() if least < peak < least * 2**_LARGEST_SHIFT}

    def shift(stream: Stream, _: ir.Value) -> int | str:
        return _objection(stream, large) or _shift(stream, peaks, dtype, headroom)

    return _rescale(model, large, shift, journal)


def repeat_rescaling(model: ir.Model, shifts: Mapping[str, int], journal: Journal) -> Scaled:
    """Do again what ``Journal.shifts`` records."""
    return _rescale(model, set(shifts), lambda _, seed: shifts[name_of(seed)], journal)


def _rescale(model: ir.Model, names: set[str], shift: Shift, journal: Journal) -> Scaled:
    large = [v for node in nodes(model.graph) for v in results(node) if v.name in names]
    made: Scaled = {}
    if not large:
        return made
    finder, settled = StreamFinder(model, large), set[ir.Value]()
    for seed in large:
        if seed in settled or (stream := finder.stream_through(seed)) is None:
            continue
        settled.update(stream.degrees)
        where, bits = [name_of(seed.producer() or seed)], shift(stream, seed)
        if isinstance(bits, str):
            journal.refuse(RESCALE, where, bits)
            continue
        journal.applied.append(Entry(RESCALE, tuple(where)))
        journal.shifts |= {name_of(v): bits for v in stream.degrees if v in finder.large}
        for name, (source, factor) in _apply(model, stream, bits).items():
            first, earlier = made.get(source, (source, 1.0))
            made[name] = first, earlier * factor
        prune(model.graph)
        finder = StreamFinder(model, set(large) - settled)
    return made


def _objection(stream: Stream, large: set[str]) -> str | None:
    if not stream.norms:
        return "no norm ends its stream"
    converted = [value for value, _ in stream.conversions() if not is_foldable(value)]
    relieved = [v for v, d in stream.degrees.items() if d == 1 and v.name in large]
    if not set(relieved) - set(converted):
        return "it is needed at its own size"
    if len(converted) > len(relieved) + 1:
        return f"its stream would take {len(converted)} more multiplications"
    return None


def _shift(
    stream: Stream, peaks: Mapping[str, float], dtype: ir.DataType, headroom: float
) -> int | str:
    carried = {v: peaks.get(name_of(v), 0.0) for v, d in stream.degrees.items() if d == 1}
    excess = max(carried.values()) / largest(dtype)
    needed, wished = (math.ceil(math.log2(excess * room)) for room in (headroom, _ROOM))
    floor, ceiling = smallest_normal(dtype) * _MARGIN, largest(dtype) / _MARGIN
    spare = {value: math.log2(peak / floor) for value, peak in carried.items() if peak > floor}
    for (node, position), need in stream.needs.items():
        weight = node.inputs[position]
        if weight and position in law_of(node).factors and is_constant(weight):
            peak = finite_peak(weight)
            if floor < peak < ceiling:
                spare[weight] = math.log2(peak / (floor if need > 0 else ceiling)) / need
    tightest = min(spare, key=spare.__getitem__)
    if spare[tightest] < needed:
        return f"a factor of 2^-{needed} would take {name_of(tightest)!r} out of the type's range"
    return min(max(needed, wished), math.floor(spare[tightest]))


def _apply(model: ir.Model, stream: Stream, bits: int) -> Scaled:
    """Changed values get new names, so that nothing takes them for the source's."""

    def factor(degree: float) -> float:
        return float(2.0 ** (-bits * degree))

    names = {value: name_of(value) for value in stream.degrees}
    made = {}
    for value, degree in stream.degrees.items():
        rename(model, value, f"{value.name}/rescaled")
        made[name_of(value)] = names[value], factor(degree)
    versions: dict[tuple[ir.Value | None, float], ir.Value] = {}
    for value, need in stream.conversions():
        source, ratio = names.get(value, name_of(value)), factor(need - stream.degree(value))
        if is_foldable(value):
            versions[value, need] = scaled_constant(model, value, np.float32(ratio))
            continue
        versions[value, need] = product = _product(model, value, ratio, source)
        if need:
            made[name_of(product)] = source, factor(need)
        else:
            product.name, product.doc_string = source, value.doc_string
    for (node, position), need in stream.needs.items():
        node.replace_input_with(position, versions[node.inputs[position], need])
    for value in [value for value in stream.degrees if value.is_graph_output()]:
        assert value.graph is not None
        outputs = value.graph.outputs
        outputs[:] = [versions[value, 0] if output is value else output for output in outputs]
    for node, degree in stream.norms.items():
        if default := law_of(node).epsilon:
            set_attribute(node, "epsilon", attribute(node, "epsilon", default) * factor(2 * degree))
    return made


def _product(model: ir.Model, value: ir.Value, factor: float, name: str) -> ir.Value:
    """Built right after the value, where every reader sees it."""
    graph, source = value.graph, value.producer()
    assert graph is not None
    b = Builder(model, graph, before=next(iter(graph), None), prefix=f"{name}/rescale")
    product = b.Mul(value, b.constant(factor, FLOAT)).value
    product.type, product.shape = value.type, value.shape
    if source is not None:
        source.append(b.built[0])
    return product
