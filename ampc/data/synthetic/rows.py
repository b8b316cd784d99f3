"""Ids that visit the rows of an embedding table, the unusual ones first.

One token, often a special one at the table's end, can make activations far larger than any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds, required_inputs
from ampc.data.synthetic.uses import Table, uses_of
from ampc.graph.query import name_of, nodes, values
from ampc.graph.tensors import Array

# In multiplications. Once the unusual rows have run, a few more of the rest are worth little.
_WORK_FOR_ALL_ROWS = 2e10
_WORK_FOR_SOME = 1e9
_WORK_OF_A_RUN = 5e6
_WORK_OF_A_NODE = 3e5
_CHUNK = 2**20


@dataclass(frozen=True)
class Sweep:
    ids: dict[str, Array]
    """For each input, all its valid ids, in the order in which to try them."""
    batches: int

    def feeds(self, base: Feeds) -> Iterator[Feeds]:
        for number in range(self.batches):
            made = dict(base)
            for name, ids in self.ids.items():
                like = base[name]
                chosen = ids.take(np.arange(like.size) + number * like.size, mode="wrap")
                # Column by column, so that the most unusual ids start their sequences.
                made[name] = chosen.reshape(like.shape, order="F").astype(like.dtype, order="C")
            yield made


def sweep_of(model: ir.Model, base: Feeds) -> Sweep:
    """As many batches as every row needs, or as a small amount of work allows; at least one."""
    ids: dict[str, Array] = {}
    tables: set[ir.Value | None] = set()
    for value in required_inputs(model.graph.inputs):
        like = base.get(name_of(value))
        if isinstance(like, np.ndarray) and like.dtype.kind in "iu" and like.size:
            used = uses_of(value).tables
            if (found := _ids(used, int(np.iinfo(like.dtype).max))).size:
                ids[name_of(value)] = found
                tables.update(table.stored for table in used)
    if not ids:
        return Sweep({}, 0)
    stored = (v.const_value for v in values(model.graph) if v not in tables)
    weights = sum(tensor.size for tensor in stored if tensor is not None)
    positions = max(item.size for item in base.values() if isinstance(item, np.ndarray))
    needed = max(math.ceil(len(found) / base[name].size) for name, found in ids.items())
    work = weights * positions + _WORK_OF_A_NODE * len(nodes(model.graph)) + _WORK_OF_A_RUN
    if needed * work <= _WORK_FOR_ALL_ROWS:
        return Sweep(ids, needed)
    return Sweep(ids, max(1, int(_WORK_FOR_SOME / work)))


def _ids(tables: list[Table], highest: int) -> Array:
    """Those that fall within every table, ordered by the largest stored one."""
    stored = [(t.stored.const_value, t.offset) for t in tables if t.stored and t.stored.const_value]
    if not stored or any(table.scale != 1 for table in tables):
        return np.zeros(0, np.int64)
    tensor, offset = max(stored, key=lambda found: found[0].size)
    ids = _unusual_first(tensor.numpy()) - int(offset)
    is_valid = (ids >= 0) & (ids <= highest)
    for table in tables:
        if isinstance(table.rows, int):
            is_valid &= (ids + table.offset >= 0) & (ids + table.offset < table.rows)
    return np.asarray(ids[is_valid])


def _unusual_first(table: Array) -> Array:
    """Rows in turn from the most extreme by each measure, and from both ends of the table."""
    if not table.size:
        return np.zeros(0, np.int64)
    rows = table.reshape(len(table), -1)
    peaks, norms = np.zeros((2, len(rows)))
    step = max(1, _CHUNK // rows.shape[1])
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step].astype(np.float32, copy=False)
            peaks[start : start + step] = np.abs(chunk).max(axis=1)
            norms[start : start + step] = np.sqrt(np.einsum("ij,ij->i", chunk, chunk))
        place = np.arange(len(rows))
        measures = (-peaks / norms, -peaks, -norms, norms, -place, place)
    turns = np.stack([np.argsort(measure, kind="stable") for measure in measures], axis=1).ravel()
    return np.asarray(turns[np.sort(np.unique(turns, return_index=True)[1])])
