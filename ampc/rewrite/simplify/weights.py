"""Keeping one copy of a tied weight that an exporter wrote twice."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.query import name_of
from ampc.graph.tensors import FLOAT, SMALL, finite_bounds, is_constant


def share_weights(model: ir.Model) -> int:
    """A transposed copy becomes a Transpose, which the runtime folds. Returns how many went."""
    graph = model.graph
    seen: dict[Hashable, ir.Value] = {}
    count = 0
    for value in list(graph.initializers.values()):
        tensor = value.const_value
        if (
            tensor is None
            or tensor.dtype != FLOAT
            or tensor.size <= SMALL
            or not is_constant(value)
        ):
            continue
        first = seen.setdefault((tensor.size, finite_bounds(value)), value)
        if first is value or first.const_value is None or value.is_graph_output():
            continue
        original, copy = first.const_value.numpy(), tensor.numpy()
        if original.min() == original.max():  # all zeros or ones: equal by chance, not tied
            continue
        if np.array_equal(original, copy):
            value.replace_all_uses_with(first)
        elif original.ndim == 2 and np.array_equal(original.T, copy):
            b = Builder(model, before=next(iter(graph), None), prefix=name_of(value))
            value.replace_all_uses_with(b.Transpose(first, perm=[1, 0]).value)
        else:
            continue
        del graph.initializers[name_of(value)]
        count += 1
    return count
