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
from ampc.graph.tensors import Array, scalar_constant

_MOST_FLAGS = 4


def other_paths(model: ir.Model, base: Feeds) -> Iterator[Feeds]:
    """First ``base`` with other values for what decides a condition, then wholly made-up inputs."""
    control = [node for node in nodes(model.graph) if op_name(node) in ("If", "Loop")]
    conditions = [value for node in control for value in node.inputs[:2] if value is not None]
    deciding = ancestors(conditions)
    read = {*conditions, *(value for node in deciding for value in reads(node))}
    compared = (v for node in deciding if op_name(node) in ops.COMPARISONS for v in operands(node))
    thresholds = sorted({n for n in map(scalar_constant, compared) if n is not None})
    arrays = {
        name_of(value): array
        for value in required_inputs(model.graph.inputs)
        if value in read and isinstance(array := base.get(name_of(value)), np.ndarray)
    }
    flags = [name for name, array in arrays.items() if array.dtype == bool][:_MOST_FLAGS]
    for count in range(1, len(flags) + 1):
        for flipped in itertools.combinations(flags, count):
            yield {**base, **{name: np.asarray(~base[name]) for name in flipped}}
    for name, array in arrays.items():
        yield from ({**base, name: other} for other in _other_values(array, thresholds))
    for attempt in synthetic_batches(model):
        yield from attempt


def _other_values(array: Array, thresholds: list[float]) -> Iterator[Array]:
    if array.size == 1 and array.dtype.kind in "iuf":
        near = [number + step for step in (0, 1, -1) for number in thresholds]
        for number in dict.fromkeys([*near, 2]):
            is_valid = array.dtype.kind == "f" or 0 <= number <= np.iinfo(array.dtype).max
            if is_valid and number != array.item():
                yield np.full_like(array, number)
    elif array.dtype.kind == "f":
        yield from (-array, np.abs(array), -np.abs(array))
