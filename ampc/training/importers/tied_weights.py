"""Undoing what exporters do to the sharing of weights, where only their content tells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ampc.graph.edit import remove_node
from ampc.graph.query import name_of, op_name
from ampc.graph.tensors import SMALL
from ampc.training.importers.origins import (
    Recovery,
    content,
    float_initializers,
    is_uniform,
    shape_of,
)


def copies_of(value: ir.Value) -> list[ir.Node]:
    """Exporters store equal tensors once, and give the others' names to Identity nodes."""
    return [
        node
        for node in value.consumers()
        if op_name(node) == "Identity"
        and node.graph is value.graph
        and not node.outputs[0].is_graph_output()
    ]


def separate(recovery: Recovery, copy: ir.Node) -> ir.Value:
    """Store the result of an Identity node."""
    assert copy.inputs[0] is not None
    own = recovery.split(copy.inputs[0], name_of(copy.outputs[0]))
    copy.outputs[0].replace_all_uses_with(own)
    remove_node(copy)
    return own


def fresh_copies(model: ir.Model) -> list[ir.Node]:
    """New norms share their ones and zeros. Trained as one they would stay equal."""
    return [
        node
        for value in float_initializers(model)
        if shape_of(value)
        and 0 < len(copies := copies_of(value)) < len(value.uses())
        and is_uniform(content(value))
        for node in copies
    ]


def output_layers(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Constant folding stores a tied output layer as a transposed copy of the embedding table."""
    stored = float_initializers(model)
    tables = [v for v in stored if _is_read_by(v, "Gather") and np.prod(shape_of(v)) > SMALL]
    return transposes((v for v in stored if v not in tables and _is_read_by(v, "MatMul")), tables)


def transposes(
    copies: Iterable[ir.Value], sources: Iterable[ir.Value]
) -> list[tuple[ir.Value, ir.Value]]:
    """Each of ``copies`` that is the transpose of one of ``sources``, with the first such."""
    by_shape = defaultdict(list)
    for source in sources:
        if len(shape_of(source)) == 2 and 0 not in shape_of(source):
            by_shape[shape_of(source)[::-1]].append(source)
    first_rows: dict[ir.Value, bytes] = {}  # spare most pairs the slow comparison
    found = []
    for copy in copies:
        alike = by_shape.get(shape_of(copy), [])
        first_rows |= {s: content(s)[0].tobytes() for s in alike if s not in first_rows}
        if alike and not is_uniform(array := content(copy)):
            column = array[:, 0].tobytes()
            likely = (source for source in alike if first_rows[source] == column)
            found += [(copy, s) for s in likely if np.array_equal(array.T, content(s))][:1]
    return found


def _is_read_by(value: ir.Value, op: str) -> bool:
    return any(op_name(node) == op for node in value.consumers())
