"""Named arrays as people save them. Large files are mapped, so data may be larger than memory."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.lib import format as npy
from numpy.typing import NDArray

from ampc.support.errors import AmpcError, one_line
from ampc.support.files import PathLike, existing_file

Array = NDArray[Any]
Loaders = dict[str, Callable[[], Array]]

NPY = ".npy"
ARCHIVES = (".npz", ".safetensors")
PICKLES = (".pt", ".pth", ".pkl", ".pickle")
MAP_ABOVE = 2**20
"""Smaller arrays are read outright: each mapping holds a file open, and skips a zip's checksum."""

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
    zlib.error,
    zipfile.BadZipFile,
    safetensors.SafetensorError,
)
_SAFETENSORS_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def read_arrays(path: PathLike, what: str) -> Mapping[str, Array]:
    """The arrays in an .npz, .safetensors or .npy file, or in a folder of .npy files.

    An .npy file's array is named after the file. Each array is opened when first asked for, and
    keeps the byte order and layout that it has on disk. ``what`` names the file in messages.
    """
    source = Path(path)
    if not source.is_dir():
        return _LazyArrays(_file_loaders(existing_file(source, what), what))
    files = [file for file in entries(source, what) if file.suffix.lower() == NPY]
    if not files:
        raise AmpcError(f"{what} folder {source} holds no .npy files")
    return _LazyArrays({file.stem: functools.partial(_open_npy, file, what) for file in files})


def entries(folder: Path, what: str) -> list[Path]:
    """What a folder holds, without hidden files and system litter, with ``2`` before ``10``."""
    with _reading(f"{what} folder {folder}"):
        found = [p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", path.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


class _LazyArrays(Mapping[str, Array]):
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._loaded: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._loaded:
            self._loaded[name] = self._loaders[name]()
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except AmpcError:
        raise
    except OSError as error:
        raise AmpcError(f"cannot read {label}: {error.strerror or one_line(error)}") from None
    except MemoryError:
        raise AmpcError(
            f"{label} does not fit in memory; save it uncompressed, which is read in pieces"
        ) from None
    except _DAMAGE as error:
        raise AmpcError(f"{label} is truncated or damaged: {one_line(error)}") from None


def _file_loaders(path: Path, what: str) -> Loaders:
    """Goes by a file's contents, since its suffix may be missing or wrong."""
    label = f"{what} {path}"
    with _reading(label):
        with path.open("rb") as stream:
            start = stream.read(32)
        if start.startswith(npy.MAGIC_PREFIX):
            return {path.stem: functools.partial(_open_npy, path, what)}
        if start[8:9] == b"{" and start[4:8] == bytes(4):  # a 64-bit length, then JSON
            return _safetensors_loaders(path, label)
        if start.startswith(b"PK"):
            return _npz_loaders(path, label)
    if start.startswith(b"\x80") or path.suffix.lower() in PICKLES:
        raise _pickle_refusal(label)
    if start.startswith(b"version https://git-lfs"):
        raise AmpcError(f"{label} is a Git LFS pointer, not the data itself; run 'git lfs pull'")
    raise AmpcError(f"{label} does not hold arrays in .npz, .npy or .safetensors format")


def _pickle_refusal(label: str) -> AmpcError:
    return AmpcError(
        f"{label} is pickled, and loading a pickle can run any code; save plain arrays with "
        "numpy.savez(path, name=array) or safetensors' save_file"
    )


def _open_npy(path: Path, what: str) -> Array:
    label = f"{what} {path}"
    with _reading(label), existing_file(path, what).open("rb") as stream:
        return _read_npy(stream, path.stat().st_size, label, (path, 0))


def _npz_loaders(path: Path, label: str) -> Loaders:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not Path(m.filename).name.startswith("._")]
    arrays = {m.filename[: -len(NPY)]: m for m in members if m.filename.lower().endswith(NPY)}
    if not arrays and any(member.filename.endswith(".pkl") for member in members):
        raise _pickle_refusal(f"{label}, a PyTorch file,")
    if not arrays:
        raise AmpcError(f"{label} holds no arrays")
    return {
        name: functools.partial(_open_member, path, member, f"array {name!r} in {label}")
        for name, member in arrays.items()
    }


def _open_member(path: Path, member: zipfile.ZipInfo, label: str) -> Array:
    with _reading(label), path.open("rb") as file:
        file.seek(member.header_offset)
        skipped = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        start = member.header_offset + _ZIP_HEADER.size + skipped
        place = (path, start) if member.compress_type == zipfile.ZIP_STORED else None
        with zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            return _read_npy(stream, member.file_size, label, place)


def _read_npy(stream: IO[bytes], length: int, label: str, place: tuple[Path, int] | None) -> Array:
    """``place`` is the file and offset where the stream's bytes lie, if they are not compressed."""
    is_short_header = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_short_header else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise _pickle_refusal(f"{label}, an array of Python objects,")
    header, size = stream.tell(), math.prod(shape) * dtype.itemsize
    if header + size > length:
        raise ValueError(f"its shape needs {size} bytes, and it has {length - header}")
    if place is None or size <= MAP_ABOVE:
        stream.seek(0)
        array = npy.read_array(stream, allow_pickle=False)
    else:
        array = np.memmap(
            place[0], dtype, "r", place[1] + header, shape, "F" if is_fortran else "C"
        )
    # numpy has no code for bfloat16, and saves it as two opaque bytes.
    return np.asarray(array.view(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else array)


def _safetensors_loaders(path: Path, label: str) -> Loaders:
    # The library checks the header against the file, but would copy each tensor to memory.
    with safetensors.safe_open(path, "numpy") as checked:
        names = checked.keys()
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    is_small = path.stat().st_size <= MAP_ABOVE
    data = (np.fromfile(path, np.uint8) if is_small else np.memmap(path, np.uint8, "r"))[start:]

    def view(name: str) -> Array:
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise AmpcError(f"array {name!r} in {label} has the unsupported type {entry['dtype']}")
        raw = np.asarray(data[slice(*entry["data_offsets"])])
        array: Array = raw.view(_SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
        return array

    return {name: functools.partial(view, name) for name in names}
