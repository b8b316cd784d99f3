"""The FlatBuffers ``checkpoint`` file of onnxruntime-training, read for its parameters."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from flatbuffers import number_types
from flatbuffers.table import Table

from ampc.graph.tensors import Array
from ampc.support.errors import AmpcError, one_line
from ampc.support.files import existing_file

_IDENTIFIER = b"ODTC"
_NEWEST_VERSION = 2

# Field numbers in the tables Checkpoint, ModuleState and Tensor.
_VERSION, _MODULE_STATE = 0, 1
_TRAINED, _FROZEN, _IS_NOMINAL = 0, 1, 2
_NAME, _DIMS, _DATA_TYPE, _RAW_DATA, _EXTERNAL_OFFSET = 0, 2, 3, 4, 6


def is_ort_checkpoint(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(8)[4:] == _IDENTIFIER


def external_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def read_ort_checkpoint(path: Path) -> dict[str, Array]:
    data = path.read_bytes()
    try:
        root = Table(data, int.from_bytes(data[:4], "little"))
        version = _scalar(root, _VERSION, number_types.Int32Flags, 0)
        if version > _NEWEST_VERSION:
            raise AmpcError(f"checkpoint {path} is in version {version}, which ampc cannot read")
        offset = _offset(root, _MODULE_STATE)
        module = Table(data, root.Indirect(root.Pos + offset)) if offset else None
        if module is None or _scalar(module, _IS_NOMINAL, number_types.BoolFlags, False):
            raise AmpcError(f"checkpoint {path} holds no parameter values; give the full one")
        tensors = [*_tables(module, _TRAINED), *_tables(module, _FROZEN)]
        return dict(_tensor(table, path) for table in tensors)
    except AmpcError:
        raise
    except (struct.error, ValueError, TypeError, IndexError, OverflowError) as error:
        raise AmpcError(f"checkpoint {path} is truncated or damaged: {one_line(error)}") from None


def _offset(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _scalar(table: Table, field: int, flags: Any, default: Any) -> Any:
    offset = _offset(table, field)
    return table.Get(flags, table.Pos + offset) if offset else default


def _vector(table: Table, field: int, flags: Any) -> Array:
    offset = _offset(table, field)
    return np.asarray(table.GetVectorAsNumpy(flags, offset)) if offset else np.empty(0, np.uint8)


def _tables(table: Table, field: int) -> list[Table]:
    offset = _offset(table, field)
    places = range(table.VectorLen(offset)) if offset else ()
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * i)) for i in places]


def _tensor(table: Table, path: Path) -> tuple[str, Array]:
    name = _vector(table, _NAME, number_types.Uint8Flags).tobytes().decode()
    dims = _vector(table, _DIMS, number_types.Int64Flags).tolist()
    dtype = ir.DataType(_scalar(table, _DATA_TYPE, number_types.Int32Flags, 0)).numpy()
    offset = _scalar(table, _EXTERNAL_OFFSET, number_types.Int64Flags, -1)
    if offset < 0:
        return name, _vector(table, _RAW_DATA, number_types.Uint8Flags).view(dtype).reshape(dims)
    beside = existing_file(external_data_path(path), "the checkpoint's external data")
    return name, np.memmap(beside, dtype, "r", offset, (math.prod(dims),)).reshape(dims)
