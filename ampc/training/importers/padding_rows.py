"""An embedding's ``padding_idx``: the row to which PyTorch's lookup gives no gradient."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.query import attribute, name_of, nodes, op_name, operands
from ampc.graph.tensors import is_constant
from ampc.training.importers import fx_record
from ampc.training.importers.origins import Kind, Recovery, content, shape_of


def mark_padding_rows(recovery: Recovery) -> None:
    for node in nodes(recovery.model.graph):
        if op_name(node) == "Gather" and attribute(node, "axis", 0) == 0:
            row = fx_record.padding_row(node)
            row = _guess(recovery, *operands(node)) if row is None else row
            if row is not None:
                node.meta[marks.PADDING_ROW] = row


def _guess(recovery: Recovery, table: ir.Value, indices: ir.Value) -> int | None:
    """The legacy exporter records none, but that row starts as zeros, and no other does."""
    origin = recovery.origins.get(name_of(table))
    if origin is None or origin.kind is not Kind.STATE or is_constant(indices):
        return None
    if len(shape_of(table)) != 2 or min(shape_of(table)) < 3:
        return None
    empty = np.flatnonzero(~content(table).any(axis=1))
    if len(empty) != 1:
        return None
    note = f"row {empty[0]} of {table.name!r} is all zeros, and was taken for its padding_idx"
    recovery.notes += [] if note in recovery.notes else [note]
    return int(empty[0])
