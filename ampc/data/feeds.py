"""Users' data, made into the batches that a model's inputs expect."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ampc.data.arrays import ARCHIVES, NPY, PICKLES, Array, entries, read_arrays
from ampc.data.rows import split_rows
from ampc.graph.query import element_type, name_of
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.required import check_sizes
from ampc.graph.tensors import dtype_name
from ampc.support.errors import AmpcError, did_you_mean, listing, one_line
from ampc.support.files import existing_file

Feeds = dict[str, Any]
Note = Callable[[str], None]

_TEST_SET = re.compile(r"test_data_set_\d+")
_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_UNNAMED = "arr_0"  # what numpy.savez calls an array that was given no name
_SUPPLIED = "ampc.supplied"


def required_inputs(inputs: Iterable[ir.Value]) -> list[ir.Value]:
    """The inputs that have no stored default and are not optional."""
    unset = (v for v in inputs if v.const_value is None and _SUPPLIED not in v.meta)
    return [value for value in unset if not isinstance(value.type, ir.OptionalType)]


def as_supplied(value: ir.Value) -> ir.Value:
    """A stand-in for an input that data may leave out, since the caller then supplies it."""
    copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
    copy.meta.update({**value.meta, _SUPPLIED: True})
    return copy


def conform(
    feeds: Mapping[str, Any],
    inputs: Sequence[ir.Value],
    *,
    where: str = "the data",
    note: Note | None = None,
) -> Feeds:
    """One batch, in the types and shapes of ``inputs``, as contiguous native arrays."""
    if not isinstance(feeds, Mapping):
        raise AmpcError(f"{where} must map input names to arrays, not be a {type(feeds).__name__}")
    required = required_inputs(inputs)
    known = {name_of(value): value for value in inputs}
    feeds = _named(feeds, inputs)
    extra = [str(name) for name in feeds if name not in known]
    missing = [value for value in required if value.name not in feeds]
    if missing:
        raise AmpcError(_missing_message(missing, extra, where))
    if extra and note is not None:
        note(f"ignoring {listing(extra)} in the data: the model has no such input")
    batch = {
        name: _conform_value(feeds[name], value, f"{name!r} in {where}")
        for name, value in known.items()
        if name in feeds and not (feeds[name] is None and value not in required)
    }
    check_sizes({name: getattr(item, "shape", ()) for name, item in batch.items()}, inputs, where)
    return batch


def read_batches(
    data: Any, inputs: Sequence[ir.Value], note: Note | None = None
) -> Iterator[Feeds]:
    """Conformed batches, one at a time, from a path, a dict, or any iterable of those.

    Each batch owns its arrays, so it may be kept while the source reuses a buffer or is closed.
    """
    once = None if note is None else functools.cache(note)
    found = False
    for where, feeds in _sources(data, inputs):
        found = True
        for part in split_rows(_named(feeds, inputs), inputs, once):
            batch = conform(part, inputs, where=where, note=once)
            yield {name: _owned(item) for name, item in batch.items()}
    if not found:
        raise AmpcError("the data holds no batches")


def data_files(data: Any) -> list[Path]:
    """The files that ``read_batches`` would read. An iterator is left alone, and gives none."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if not path.is_dir():
            return [path]
        return [file for folder in _batch_folders(path) for file in _files(folder)]
    items = data if isinstance(data, Sequence | Set) else ()
    paths = (item for item in items if isinstance(item, str | os.PathLike))
    return [file for path in paths for file in data_files(path)]


def _named(feeds: Mapping[str, Any], inputs: Sequence[ir.Value]) -> Mapping[str, Any]:
    """A lone array without a name is for the lone input."""
    if not isinstance(feeds, Mapping) or list(feeds) != [_UNNAMED]:
        return feeds
    required = required_inputs(inputs)
    is_unknown = len(required) != 1 or _UNNAMED in map(name_of, inputs)
    return feeds if is_unknown else {name_of(required[0]): feeds[_UNNAMED]}


def _owned(item: Any) -> Any:
    if isinstance(item, list):
        return [_owned(element) for element in item]
    return item.copy() if isinstance(item, np.ndarray) else item


def _expected(value: ir.Value) -> str:
    dtype, dims = element_type(value), declared_dims(value)
    name = "any type" if dtype is None else dtype_name(dtype)
    if dims is None:
        return name
    return f"{name} [{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def _missing_message(missing: Sequence[ir.Value], extra: Sequence[str], where: str) -> str:
    first = name_of(missing[0])
    message = f"{where} lacks the input {first!r} ({_expected(missing[0])})"
    if len(missing) > 1:
        message += f", and also {listing(map(name_of, missing[1:]))}"
    if _UNNAMED in extra:
        return f"{message}; its arrays have no names, so save them as numpy.savez(path, NAME=array)"
    hint = did_you_mean(first, extra)
    if hint.endswith("?"):
        return f"{message}; is it misspelled as {hint.removeprefix('; did you mean ')}"
    return f"{message}; it has {listing(extra)} instead" if extra else message


def _conform_value(item: Any, value: ir.Value, label: str) -> Any:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if isinstance(kind, ir.SequenceType) and isinstance(kind.elem_type, ir.TensorType):
        if not isinstance(item, list | tuple) and not getattr(item, "ndim", 0):
            raise AmpcError(f"{label} must be a list of arrays: the input is a sequence")
        dtype = kind.elem_type.dtype
        return [_as_type(_as_array(element, label), dtype, label) for element in item]
    if not isinstance(kind, ir.TensorType):
        return item
    array, dims = _as_array(item, label), declared_dims(value)
    if dims in ((), (1,)) and array.shape in ((), (1,)):
        array = array.reshape((1,) * len(dims))
    if dims is not None and (problem := _shape_problem(array.shape, dims)):
        raise AmpcError(
            f"{label} has shape {list(array.shape)}, but the model expects {_expected(value)}: "
            f"{problem}"
        )
    return _as_type(array, kind.dtype, label)


def _shape_problem(shape: Sequence[int], dims: Sequence[Any]) -> str | None:
    if len(shape) != len(dims):
        hint = " (is the batch axis missing?)" if len(shape) == len(dims) - 1 else ""
        return f"its rank is {len(shape)}, not {len(dims)}{hint}"
    for axis, (size, dim) in enumerate(zip(shape, dims, strict=True)):
        if isinstance(dim, int) and size != dim:
            return f"axis {axis} has size {size}, not {dim}"
    return None


def _as_array(item: Any, label: str) -> Array:
    try:
        return np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise AmpcError(f"{label} is not an array: {one_line(error)}") from None


def _as_type(array: Array, dtype: ir.DataType, label: str) -> Array:
    if dtype == ir.DataType.STRING:
        if not all(isinstance(element, str | bytes) for element in array.flat):
            raise AmpcError(f"{label} holds {array.dtype.name}, but the model expects strings")
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
    wanted = dtype.numpy()
    if array.dtype != wanted:
        array = _converted(array, dtype, label)
    return np.require(array, wanted, ["C", "A", "E"])


def _converted(array: Array, dtype: ir.DataType, label: str) -> Array:
    """Floats may be rounded; no other value may change."""
    wanted = dtype.numpy()
    if not np.can_cast(array.dtype, np.clongdouble if wanted.kind == "c" else np.longdouble):
        held = {"U": "text", "S": "text", "O": "Python objects"}.get(array.dtype.kind)
        raise AmpcError(
            f"{label} holds {held or array.dtype.name}, but the model expects {wanted.name}"
        )
    if array.dtype.itemsize < 4:  # widening is exact, and ml_dtypes' types lack some casts
        array = array.astype(np.int32 if array.dtype.kind in "biu" else np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(wanted)
    if dtype == ir.DataType.BOOL or dtype.is_integer():
        least, most = (0, 1) if dtype == ir.DataType.BOOL else (dtype.min, dtype.max)
        changed = (array < least) | (array >= most + 1) | (result.astype(array.dtype) != array)
    else:
        changed = np.isfinite(array) & ~np.isfinite(result)
    if changed.any():
        raise AmpcError(
            f"{label} holds {array[changed].flat[0]}, which does not fit {wanted.name}, "
            "the type that the model expects"
        )
    return result


def _sources(data: Any, inputs: Sequence[ir.Value]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each batch as it was given, with how to speak of it."""
    if isinstance(data, Mapping):
        yield "the data", data
    elif isinstance(data, str | os.PathLike):
        yield from _path_sources(Path(data), inputs)
    elif isinstance(data, Iterable) and not isinstance(data, np.ndarray | bytes):
        for number, item in enumerate(data, 1):
            if isinstance(item, str | os.PathLike):
                yield from _path_sources(Path(item), inputs)
            else:
                yield f"batch {number} of the data", item
    else:
        raise AmpcError(
            "data is a path, a dict of arrays by input name, or an iterable of those, "
            f"not {type(data).__name__}"
        )


def _path_sources(
    path: Path, inputs: Sequence[ir.Value]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if not path.is_dir():
        yield str(path), _read_file(path, inputs)
        return
    folders = _batch_folders(path)
    if not folders:
        pickles = [file for file in entries(path, "data") if file.suffix.lower() in PICKLES]
        hint = f"; pickles such as {pickles[0].name} are never loaded" if pickles else ""
        raise AmpcError(
            f"data folder {path} holds no .npz, .npy or .safetensors files, "
            f"and no test_data_set_N folders{hint}"
        )
    names = {name_of(value) for value in inputs}
    for folder in folders:
        files = _files(folder)
        if tensors := [file for file in files if _TEST_INPUT.fullmatch(file.name)]:
            yield str(folder), _read_test_set(tensors, inputs)
            continue
        single = [file for file in files if file.suffix.lower() == NPY]
        is_by_name = any(file.stem in names for file in single)
        if is_by_name or (single == files and len(required_inputs(inputs)) > 1):
            yield str(folder), read_arrays(folder, "data")
            files = [file for file in files if file not in single]
        for file in files:
            yield str(file), _read_file(file, inputs)


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in entries(folder, "data")
        if (path.suffix.lower() in (NPY, *ARCHIVES) or _TEST_INPUT.fullmatch(path.name))
        and not path.is_dir()
    ]


def _batch_folders(folder: Path) -> list[Path]:
    """ONNX test sets if there are any, else the folder itself, else the folders in it."""
    inner = [path for path in entries(folder, "data") if path.is_dir()]
    test_sets = [path for path in inner if _TEST_SET.fullmatch(path.name)]
    for candidates in (test_sets, [folder], inner):
        if found := [path for path in candidates if _files(path)]:
            return found
    return []


def _read_file(path: Path, inputs: Sequence[ir.Value]) -> Mapping[str, Any]:
    if _TEST_INPUT.fullmatch(path.name):
        return _read_test_set([path], inputs)
    arrays, required = read_arrays(path, "data"), required_inputs(inputs)
    if path.suffix.lower() != NPY or list(arrays) != [path.stem]:
        return arrays
    if len(required) > 1:
        raise AmpcError(
            f"{path} holds one array, but the model needs {listing(map(name_of, required))}; "
            "save them in one .npz file, or pass a folder with a NAME.npy for each"
        )
    return {name_of(required[0]): arrays[path.stem]} if required else arrays


def _read_test_set(files: Sequence[Path], inputs: Sequence[ir.Value]) -> Feeds:
    """``input_N.pb`` feeds the input that it names, or else the Nth that has no default."""
    by_name = {name_of(value): value for value in inputs}
    by_position = [value for value in inputs if value.const_value is None]
    feeds = {}
    for file in files:
        position = int(file.stem.partition("_")[2])
        value = by_position[position] if position < len(by_position) else None
        name, item = _read_proto(existing_file(file, "data"), value)
        feeds[name if name in by_name or value is None else name_of(value)] = item
    return feeds


def _read_proto(path: Path, value: ir.Value | None) -> tuple[str, Any]:
    raw, kind = path.read_bytes(), None if value is None else value.type
    try:
        if isinstance(kind, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(raw)
            return sequence.name, [_stored(tensor) for tensor in sequence.tensor_values]
        if isinstance(kind, ir.OptionalType):
            held = onnx.OptionalProto.FromString(raw)
            if held.HasField("sequence_value"):
                return held.name, [_stored(tensor) for tensor in held.sequence_value.tensor_values]
            return held.name, _stored(held.tensor_value) if held.HasField("tensor_value") else None
        tensor = onnx.TensorProto.FromString(raw)
        return tensor.name or path.name, _stored(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise AmpcError(f"data {path} is not a whole ONNX tensor: {one_line(error)}") from None


def _stored(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("it keeps its values in another file")
    return onnx.numpy_helper.to_array(tensor)
