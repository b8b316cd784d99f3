"""Safetensors files, written and read one tensor at a time.

The library's writer needs every tensor in memory at once, and its reader maps the file.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
import safetensors

from ampc.graph.tensors import WeightFile
from ampc.support.errors import AmpcError, one_line
from ampc.support.files import PathLike, existing_file

_CODES = {
    "DOUBLE": "F64", "FLOAT": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16", "BOOL": "BOOL",
    "INT64": "I64", "INT32": "I32", "INT16": "I16", "INT8": "I8",
    "UINT64": "U64", "UINT32": "U32", "UINT16": "U16", "UINT8": "U8",
}  # fmt: skip
STORABLE = {ir.DataType[name]: code for name, code in _CODES.items()}
_TYPES = {code: dtype for dtype, code in STORABLE.items()}
_LENGTH = struct.Struct("<Q")


def raw_bytes(tensor: Any) -> Any:
    """A tensor's data, without a copy where that can be."""
    if tensor.dtype not in STORABLE:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def write_tensors(
    stream: BinaryIO, tensors: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
    """The same ``ir`` tensors and metadata always give the same bytes."""
    # The widest types go first, which leaves every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": STORABLE[tensor.dtype],
            "shape": list(tensor.shape.numpy()),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    stream.write(_LENGTH.pack(len(text)) + text)
    for _, tensor in ordered:
        stream.write(raw_bytes(tensor))


def read_tensors(path: PathLike, what: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Lazy ``ir`` tensors, and the file's metadata."""
    found = existing_file(path, what)
    try:
        with safetensors.safe_open(found, "numpy") as checked:
            metadata = checked.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise AmpcError(f"{what} {found} is damaged or truncated: {one_line(error)}") from None
    file = WeightFile(found)
    (length,) = _LENGTH.unpack(file.read(0, _LENGTH.size).tobytes())
    header = json.loads(file.read(_LENGTH.size, length).tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise AmpcError(f"{what} {found} holds {name!r} in the unknown type {entry['dtype']}")
        like = ir.LazyTensor(_unread, _TYPES[entry["dtype"]], ir.Shape(entry["shape"]), name=name)
        tensors[name] = file.tensor(_LENGTH.size + length + entry["data_offsets"][0], like)
    return tensors, metadata


def _unread() -> Any:
    raise AssertionError("only the type and the shape of this tensor are known")
