"""Arrays of examples, dealt out in batches to steps, ranks and micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ampc.data.arrays import NPY, read_arrays
from ampc.data.feeds import Feeds, Note, conform, data_files, required_inputs
from ampc.graph.query import name_of
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import Array
from ampc.support.errors import AmpcError, listing


class Dataset:
    """Each input's examples lie along axis 0, in one array or in several that follow each other.

    An array that fits its input whole, such as a scalar or a fixed mask, goes to every batch.
    """

    def __init__(self, paths: Sequence[Path], inputs: Sequence[ir.Value], note: Note) -> None:
        self.label = where = ", ".join(map(str, paths))
        self.files = [file for path in paths for file in data_files(path)]
        named = {name_of(value): value for value in inputs}
        shards = _shards(paths, self.files, inputs, note)
        lengths = {
            name: sum(map(len, arrays))
            for name, arrays in shards.items()
            if all(array.ndim for array in arrays) and dims_of(named[name]) != ()
        }
        is_whole = {name: _first_dim(named[name]) == len(shards[name][0]) for name in lengths}
        longest = max((lengths[name] for name in lengths if not is_whole[name]), default=None)
        self.rows = max(lengths.values(), default=0) if longest is None else longest
        by_row = [name for name in lengths if lengths[name] == self.rows or not is_whole[name]]
        if any(_first_dim(named[name]) is None for name in by_row):
            by_row = [name for name in by_row if not is_whole[name]]
        if not self.rows:
            raise AmpcError(f"{where} holds no rows")
        if len({lengths[name] for name in by_row}) > 1:
            counts = ", ".join(f"{name!r} has {lengths[name]}" for name in by_row)
            raise AmpcError(f"the arrays in {where} differ in their number of rows: {counts}")
        self._shards = {name: _joinable(name, shards[name], where) for name in by_row}
        self._whole = {name: arrays[0] for name, arrays in shards.items() if name not in by_row}
        self.fixed_batch = next(filter(None, (_first_dim(named[name]) for name in by_row)), None)
        """The only batch size that the step takes, if it is not free."""
        self.usable_rows = self.rows - self.rows % (self.fixed_batch or 1)
        if not self.usable_rows:
            raise AmpcError(
                f"{where} has {self.rows} rows, but the step takes batches of {self.fixed_batch}"
            )
        conform(self.first_batch(1), inputs, where=where)

    def order(self, epoch: int, seed: int | None) -> Array:
        """The rows of an epoch: shuffled, unless ``seed`` is None."""
        if seed is None:
            return np.arange(self.usable_rows)
        return np.random.default_rng([seed, epoch]).permutation(self.rows)[: self.usable_rows]

    def pieces(self, rows: Array, count: int) -> list[Array]:
        """``rows`` in ``count`` near-equal pieces or fewer, or in pieces of the fixed size."""
        count = len(rows) // self.fixed_batch if self.fixed_batch else min(count, len(rows))
        return np.array_split(rows, count)

    def take(self, rows: Array) -> Feeds:
        return self._whole | {name: _take(arrays, rows) for name, arrays in self._shards.items()}

    def first_batch(self, size: int) -> Feeds:
        return self.take(np.arange(self.fixed_batch or min(size, self.rows)))

    def arrays(self, name: str) -> list[Array]:
        return self._shards.get(name, [])


def _first_dim(value: ir.Value) -> int | None:
    first = (dims_of(value) or (None,))[0]
    return first if isinstance(first, int) and first > 0 else None


def _shards(
    paths: Sequence[Path], files: Sequence[Path], inputs: Sequence[ir.Value], note: Note
) -> dict[str, list[Array]]:
    for path in paths:
        if not data_files(path):
            raise AmpcError(f"data folder {path} holds no .npz, .npy or .safetensors files")
    names, required = {value.name for value in inputs}, required_inputs(inputs)
    shards: dict[str, list[Array]] = {}
    extra: dict[str, None] = {}
    opened = [(file, read_arrays(file, "data")) for file in files]
    for file, arrays in opened:
        for name in arrays:
            is_unnamed = file.suffix.lower() == NPY or list(arrays) == ["arr_0"]
            if name in names:
                shards.setdefault(name, []).append(arrays[name])
            elif is_unnamed and len(required) == 1 and not any(names & {*a} for _, a in opened):
                shards.setdefault(name_of(required[0]), []).append(arrays[name])
            else:
                extra[name] = None
    if any(value.name not in shards for value in required):
        conform(extra | shards, inputs, where=", ".join(map(str, paths)))  # words the refusal
    if extra:
        note(f"ignoring {listing(extra)} in the data: the step has no such input")
    return shards


def _joinable(name: str, arrays: list[Array], where: str) -> list[Array]:
    shapes = list(dict.fromkeys(array.shape[1:] for array in arrays))
    if len(shapes) > 1:
        raise AmpcError(
            f"the rows of {name!r} in {where} differ in shape: "
            f"{list(shapes[0])} and {list(shapes[1])}; pad them to one"
        )
    return arrays


def _take(arrays: list[Array], rows: Array) -> Array:
    if len(arrays) == 1:
        return arrays[0][rows]
    ends = np.cumsum([len(array) for array in arrays])
    homes = np.searchsorted(ends, rows, side="right")
    return np.stack([arrays[n][row - ends[n]] for n, row in zip(homes, rows, strict=True)])
