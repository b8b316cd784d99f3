"""Inputs that may take a model down the branches that its data did not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds, required_inputs
from ampc.data.synthetic.probe import synthetic_batches
from ampc.graph import ops
from ampc.graph.query import ancestors, name_of, nodes, op_name, operands, reads
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.tensors import Array, scalar_constant

_MOST_FLAGS = 4
_LONG = 256
_LONGEST = 1024  # memory may grow with the square of a length


def other_paths(model: ir.Model, base: Feeds) -> Iterator[Feeds]:
    """``base`` with other values for what decides a condition, then resized, then all made up.

    A branch may need both another value and another size, as that for another sample rate does.
    """
    control = [node for node in nodes(model.graph) if op_name(node) in ("If", "Loop")]
    if control:
        conditions = [value for node in control for value in node.inputs[:2] if value is not None]
        switches = _switches(model, conditions)
        yield from _switched(base, switches)
        for feeds in _resized(model, base):
            yield from _switched(feeds, switches)
            yield feeds
    for attempt in synthetic_batches(model):
        yield from attempt


def _switches(model: ir.Model, conditions: list[ir.Value]) -> dict[str, list[float]]:
    """The inputs whose values decide a condition, each with the numbers that it is compared to."""

    def is_a_size(value: ir.Value) -> bool:
        return (node := value.producer()) is not None and node.op_type in ops.SHAPE_READERS

    inputs = required_inputs(model.graph.inputs)
    found: dict[str, dict[float, None]] = {}
    for condition in conditions:
        deciding = ancestors([condition], stop=is_a_size)
        read = {condition, *(value for node in deciding for value in reads(node))}
        compared = (v for n in deciding if op_name(n) in ops.COMPARISONS for v in operands(n))
        numbers = sorted({n for n in map(scalar_constant, compared) if n is not None})
        for value in filter(read.__contains__, inputs):
            found.setdefault(name_of(value), {}).update(dict.fromkeys(numbers))
    return {name: list(numbers) for name, numbers in found.items()}


def _switched(base: Feeds, switches: dict[str, list[float]]) -> Iterator[Feeds]:
    arrays = {name: base[name] for name in switches if isinstance(base.get(name), np.ndarray)}
    flags = [name for name, array in arrays.items() if array.dtype == bool][:_MOST_FLAGS]
    for count in range(1, len(flags) + 1):
        for flipped in itertools.combinations(flags, count):
            yield {**base, **{name: np.asarray(~base[name]) for name in flipped}}
    for name, array in arrays.items():
        yield from ({**base, name: other} for other in _other_values(array, switches[name]))


def _other_values(array: Array, thresholds: list[float]) -> Iterator[Array]:
    if array.size == 1 and array.dtype.kind in "iuf":
        near = [number + step for step in (0, 1, -1) for number in thresholds]
        for number in dict.fromkeys([*near, 2]):
            is_valid = array.dtype.kind == "f" or 0 <= number <= np.iinfo(array.dtype).max
            if is_valid and number != array.item():
                yield np.full_like(array, number)
    elif array.dtype.kind == "f":
        yield from (-array, np.abs(array), -np.abs(array))


def _resized(model: ir.Model, base: Feeds) -> Iterator[Feeds]:
    """``base`` with its longest open axes cut short or repeated."""
    sizes = {
        (name, axis): size
        for value in required_inputs(model.graph.inputs)
        if isinstance(array := base.get(name := name_of(value)), np.ndarray)
        for axis, (dim, size) in enumerate(
            zip(declared_dims(value) or (), array.shape, strict=False)
        )
        if not isinstance(dim, int)
    }
    longest = max(sizes.values(), default=0)
    for length in dict.fromkeys((longest // 2, 2 * longest, max(longest, _LONG))):
        if longest and length not in (0, longest) and length <= max(longest, _LONGEST):
            made = dict(base)
            for name, axis in (place for place, size in sizes.items() if size == longest):
                made[name] = made[name].take(np.arange(length), axis, mode="wrap")
            yield made
