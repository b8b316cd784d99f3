"""Undoing what exporters do to the sharing of weights."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, remove_node, value_like
from ampc.graph.query import name_of, op_name
from ampc.graph.tensors import FLOAT, SMALL, Array, detached, is_constant


def is_uniform(array: Array) -> bool:
    return array.size == 0 or bool(array.min() == array.max())


def separate_fresh_copies(model: ir.Model) -> None:
    """Exporters store equal tensors once, so new norms share their ones and zeros through Identity
    nodes. Trained as one they would stay equal, so each gets its own again."""
    for value in _matrices_and_vectors(model):
        copies = [
            node
            for node in value.consumers()
            if op_name(node) == "Identity"
            and node.graph is model.graph
            and not node.outputs[0].is_graph_output()
        ]
        tensor = value.const_value
        assert tensor is not None
        if not 0 < len(copies) < len(value.uses()) or not is_uniform(tensor.numpy()):
            continue
        for node in copies:
            own = value_like(value, name_of(node.outputs[0]))
            own.const_value = detached(tensor)
            own.const_value.name = own.name
            node.outputs[0].replace_all_uses_with(own)
            remove_node(node)
            model.graph.register_initializer(own)


def tie_transposed_copies(model: ir.Model, note: Callable[[str], None]) -> None:
    """Constant folding stores a tied output layer as a transposed copy of the embedding table."""
    weights = [v for v in _matrices_and_vectors(model) if v.shape is not None and len(v.shape) == 2]
    tables = [v for v in weights if _is_read_by(v, "Gather") and v.const_value.size > SMALL]  # type: ignore[union-attr]
    for table in tables:
        for copy in weights:
            if copy not in tables and copy.is_initializer() and _is_transpose(copy, table):
                b = Builder(model, before=model.graph[0], prefix=name_of(copy))
                tied = b.Transpose(table, perm=[1, 0]).value
                copy.replace_all_uses_with(tied, replace_graph_outputs=True)
                del model.graph.initializers[name_of(copy)]
                hand_over_name(model, copy, tied, "/copy")
                note(f"{tied.name!r} is the transpose of {table.name!r}, and stays tied to it")


def _matrices_and_vectors(model: ir.Model) -> list[ir.Value]:
    stored = model.graph.initializers.values()
    return [v for v in stored if is_constant(v) and v.dtype == FLOAT and len(v.shape or ()) > 0]


def _is_read_by(value: ir.Value, op: str) -> bool:
    return any(op_name(node) == op for node in value.consumers())


def _is_transpose(copy: ir.Value, table: ir.Value) -> bool:
    left, right = copy.const_value, table.const_value
    assert left is not None and right is not None
    if left.shape.numpy() != right.shape.numpy()[::-1] or not _is_read_by(copy, "MatMul"):
        return False
    first, second = left.numpy(), right.numpy()
    if not np.array_equal(first[:, 0], second[0]):  # spares most pairs the slow comparison
        return False
    return np.array_equal(first.T, second) and not is_uniform(second)
