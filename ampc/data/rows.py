"""Cutting many rows of data into the batches of a model whose batch size is fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ampc.graph.query import name_of
from ampc.graph.shapes.declared import declared_dims


def split_rows(
    feeds: Mapping[str, Any], inputs: Sequence[ir.Value], note: Callable[[str], None] | None
) -> list[Mapping[str, Any]]:
    """The batches in ``feeds``: itself, unless it has too many rows and is otherwise right.

    An input that already fits, such as a starting state or a threshold, goes into every batch.
    """
    if not isinstance(feeds, Mapping):
        return [feeds]
    feeds = dict(feeds)  # an open archive reads an array again each time it is asked
    overfull, dynamic = {}, {}
    for value in inputs:
        name, dims = name_of(value), declared_dims(value)
        shape = tuple(getattr(feeds.get(name), "shape", ()))
        if not (isinstance(value.type, ir.TensorType) and dims and len(shape) == len(dims)):
            continue
        if any(isinstance(d, int) and d != n for d, n in zip(dims[1:], shape[1:], strict=True)):
            return [feeds]
        if not isinstance(dims[0], int):
            dynamic[name] = shape[0]
        elif shape[0] != dims[0]:
            overfull[name] = shape[0], dims[0]
    if len(set(overfull.values())) != 1:
        return [feeds]
    ((rows, size),) = set(overfull.values())
    if not 0 < size < rows:
        return [feeds]
    if note is not None:
        note(f"the model's batch size is fixed at {size}, so the data's rows were split")
        if rows % size:
            note(f"{rows % size} of {rows} rows were left out, since they fill no batch of {size}")
    cut = {*overfull, *(name for name, length in dynamic.items() if length == rows)}
    return [
        {name: item[start : start + size] if name in cut else item for name, item in feeds.items()}
        for start in range(0, rows - size + 1, size)
    ]
