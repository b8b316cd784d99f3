"""Arrays of examples, dealt out in batches to steps, ranks and micro-batches."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ampc.data.arrays import NPY, entries, read_arrays
from ampc.data.feeds import Feeds, Note, conform, data_files, required_inputs
from ampc.graph.query import name_of
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import Array
from ampc.support.errors import AmpcError, listing

_DIGESTED_ROWS = 2**14
_DIGESTED_BYTES = 2**25


class Dataset:
    """Each input's examples lie along axis 0, in one array or in several that follow each other.

    An array that fits its input whole, such as a scalar or a fixed mask, goes to every batch. If
    each file is one batch, it may differ from file to file.
    """

    def __init__(self, paths: Sequence[Path], inputs: Sequence[ir.Value], note: Note) -> None:
        self.label = where = ", ".join(map(str, paths))
        self.files = [file for path in paths for file in data_files(path)]
        named = {name_of(value): value for value in inputs}
        shards = _shards(paths, self.files, inputs, note)
        by_row = _row_inputs(shards, named)
        lengths = {name: sum(map(len, shards[name])) for name in by_row}
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise AmpcError(f"{where} holds no rows")
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
            raise AmpcError(f"the arrays in {where} differ in their number of rows: {counts}")
        self._shards = {name: _joinable(name, shards[name], where) for name in by_row}
        self._whole = {name: arrays for name, arrays in shards.items() if name not in by_row}
        self.fixed_batch = next(filter(None, (_first_dim(named[name]) for name in by_row)), None)
        """The only batch size that the step takes, if it is not free."""
        self.usable_rows = self.rows - self.rows % (self.fixed_batch or 1)
        if not self.usable_rows:
            raise AmpcError(
                f"{where} has {self.rows} rows, but the step takes batches of {self.fixed_batch}"
            )
        self._keeps_batches = self._must_keep_batches(named)
        conform(self.first_batch(1), inputs, where=where)

    def _must_keep_batches(self, named: Mapping[str, ir.Value]) -> bool:
        """Whether each file is one batch, and holds an array that may not be made of rows.

        A mask that is as long as the batch looks like rows, but is the same in every file.
        """
        files = self.rows // (self.fixed_batch or 1)
        is_batched = all(_fits_whole(a, named[name]) for name, a in self._shards.items())
        for name, arrays in self._whole.items():
            if _are_equal(arrays):
                self._whole[name] = arrays[:1]
            elif not is_batched or len(arrays) != files:
                raise AmpcError(
                    f"{name!r} differs from file to file in {self.label}, but it has no row for "
                    "each example, so it goes whole to every batch; store one value for it"
                )
        varies = any(len(arrays) > 1 for arrays in self._whole.values())
        return is_batched and (varies or any(map(_are_equal, self._shards.values())))

    def digest(self) -> str:
        """Tells one data set from another, however it is divided into files.

        Large data is known by evenly spaced rows.
        """
        row_bytes = sum(arrays[0][:1].nbytes for arrays in self._shards.values())
        count = min(self.rows, _DIGESTED_ROWS, max(_DIGESTED_BYTES // max(row_bytes, 1), 2))
        rows = np.linspace(0, self.rows - 1, count).round().astype(np.int64)
        parts = {name: [_take(arrays, rows)] for name, arrays in self._shards.items()}
        digest = hashlib.sha256()
        for name, arrays in sorted((parts | self._whole).items()):
            for array in arrays:
                digest.update(repr((name, array.shape)).encode() + array.tobytes())
        return digest.hexdigest()

    def order(self, epoch: int, seed: int | None) -> Array:
        """The rows of an epoch: shuffled, unless ``seed`` is None."""
        if seed is None:
            return np.arange(self.usable_rows)
        random = np.random.default_rng([seed, epoch])
        if self._keeps_batches:
            return random.permutation(
                np.arange(self.rows).reshape(-1, self.fixed_batch or 1)
            ).ravel()
        return random.permutation(self.rows)[: self.usable_rows]

    def pieces(self, rows: Array, count: int) -> list[Array]:
        """``rows`` in ``count`` near-equal pieces or fewer, or in pieces of the fixed size."""
        count = len(rows) // self.fixed_batch if self.fixed_batch else min(count, len(rows))
        return np.array_split(rows, count)

    def take(self, rows: Array) -> Feeds:
        file = rows[0] // (self.fixed_batch or 1)
        whole = {name: arrays[file % len(arrays)] for name, arrays in self._whole.items()}
        return whole | {name: _take(arrays, rows) for name, arrays in self._shards.items()}

    def first_batch(self, size: int) -> Feeds:
        return self.take(np.arange(self.fixed_batch or min(size, self.rows)))

    def arrays(self, name: str) -> list[Array]:
        return self._shards.get(name, [])


def _first_dim(value: ir.Value) -> int | None:
    first = (dims_of(value) or (None,))[0]
    return first if isinstance(first, int) and first > 0 else None


def _fits_whole(arrays: Sequence[Array], value: ir.Value) -> bool:
    return all(len(array) == _first_dim(value) for array in arrays)


def _are_equal(arrays: Sequence[Array]) -> bool:
    return all(np.array_equal(arrays[0], other) for other in arrays[1:])


def _row_inputs(shards: Mapping[str, list[Array]], named: Mapping[str, ir.Value]) -> list[str]:
    """The inputs whose first axis counts examples."""
    lengths = {
        name: sum(map(len, arrays))
        for name, arrays in shards.items()
        if all(array.ndim for array in arrays) and dims_of(named[name]) != ()
    }
    sizes = {name: (_first_dim(named[name]), length) for name, length in lengths.items()}
    certain = [name for name in lengths if not _fits_whole(shards[name], named[name])]
    # If every array fits its input whole, most of those that vary between files are examples.
    likely = certain or [name for name in lengths if not _are_equal(shards[name])] or [*lengths]
    usual = statistics.mode(sizes[name] for name in likely) if likely else None
    return [name for name in lengths if name in certain or sizes[name] == usual]


def _shards(
    paths: Sequence[Path], files: Sequence[Path], inputs: Sequence[ir.Value], note: Note
) -> dict[str, list[Array]]:
    for path in paths:
        if not data_files(path):
            raise AmpcError(f"data folder {path} holds no .npz, .npy or .safetensors files")
        inner = filter(Path.is_dir, entries(path, "data") if path.is_dir() else ())
        if unread := [str(folder) for folder in inner if {*data_files(folder)} - {*files}]:
            note(f"not reading the data in {listing(unread)}; name those folders too to use it")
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
