"""Stored tensors. Large ones stay on disk and are read, one at a time, when asked for."""

from __future__ import annotations

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ampc.support.errors import AmpcError

Array = NDArray[Any]

FLOAT = ir.DataType.FLOAT
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL
LOW_TYPES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
LOW = frozenset(LOW_TYPES.values())
FLOATS = LOW | {FLOAT, ir.DataType.DOUBLE}

SMALL = 1024
"""Tensors of up to this many elements are kept in memory and stored inline."""


def dtype_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _limits(dtype: ir.DataType) -> Any:
    return ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]


@functools.cache
def largest(dtype: ir.DataType) -> float:
    return float(_limits(dtype).max)


def step_at_one(dtype: ir.DataType) -> float:
    return float(_limits(dtype).eps)


@functools.cache
def smallest_normal(dtype: ir.DataType) -> float:
    return float(_limits(dtype).smallest_normal)


def convert_array(array: Array, dtype: ir.DataType) -> Array:
    """``array`` in another type, rounded to nearest even; out of range becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(array).astype(dtype.numpy(), copy=False)


def is_constant(value: ir.Value) -> bool:
    """Whether ``value`` is stored and cannot be overridden by feeding it."""
    return value.const_value is not None and not value.is_graph_input()


def small_constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy() if value.const_value.size <= SMALL else None


def scalar_constant(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    tensor = None if value is None else value.const_value
    array = small_constant(value) if tensor is not None and tensor.size == 1 else None
    if array is None or array.dtype.kind in "OSUc":
        return None
    return float(array.reshape(-1)[0])


def finite_bounds(value: ir.Value) -> tuple[float, float]:
    """The least and the greatest finite number in a stored float tensor, counting zero in."""
    tensor = value.const_value
    assert tensor is not None
    if type(tensor) is not DerivedTensor:
        return _finite_bounds(tensor.values if type(tensor) is SparseTensor else tensor.numpy())
    if tensor.bounds is None:  # it may have to be read from disk
        tensor.bounds = _finite_bounds(tensor.numpy())
    return tensor.bounds


def _finite_bounds(array: Array) -> tuple[float, float]:
    least, greatest = float(array.min(initial=0)), float(array.max(initial=0))
    if math.isfinite(least) and math.isfinite(greatest):
        return least, greatest
    return _finite_bounds(array[np.isfinite(array)])


def finite_peak(value: ir.Value) -> float:
    least, greatest = finite_bounds(value)
    return max(greatest, -least)


@functools.lru_cache(maxsize=4096)
def _shared_shape(dims: tuple[int, ...]) -> ir.Shape:
    return ir.Shape(dims, frozen=True)


def _shape_of(tensor: Any) -> Any:
    """A tensor that is still a proto would make a new shape each time it is asked."""
    if type(tensor) is ir.serde.TensorProtoTensor:
        return _shared_shape(tuple(tensor.raw.dims))
    return tensor.shape


class DerivedTensor(ir.LazyTensor):
    """A tensor that stands for ``like``, with its name and notes, and is read on each use."""

    __slots__ = ("_read", "bounds", "size")

    def __init__(
        self, read: Callable[[], Array], like: Any, dtype: ir.DataType | None = None
    ) -> None:
        shape = _shape_of(like)
        super().__init__(
            lambda: ir.Tensor(read()),
            dtype=dtype or like.dtype,
            shape=shape,
            name=like.name,
            doc_string=like.doc_string or None,
            metadata_props=dict(like.metadata_props) or None,
        )
        self._read = read
        self.bounds: tuple[float, float] | None = None
        self.size = math.prod(shape.dims)  # type: ignore[misc]

    def numpy(self) -> Array:
        return self._read()

    def tobytes(self) -> bytes:
        return self._read().tobytes() if self.dtype.bitwidth >= 8 else super().tobytes()


class SparseTensor(ir.LazyTensor):
    """A sparse initializer, which onnx-ir would drop. Passes see it dense; it is saved sparse."""

    def __init__(self, values: Array, indices: Array, dims: list[int], name: str | None) -> None:
        self.values, self.indices = values, indices
        dtype = ir.DataType.from_numpy(values.dtype)
        super().__init__(self._dense, dtype=dtype, shape=ir.Shape(dims), name=name)

    def _dense(self) -> Any:
        dense = np.zeros(self.shape.numpy(), self.values.dtype)
        if self.indices.ndim == 1:
            dense.reshape(-1)[self.indices] = self.values
        else:
            dense[tuple(self.indices.T)] = self.values
        return ir.Tensor(dense)


def retyped(tensor: Any, dtype: ir.DataType) -> Any:
    """``tensor`` in another float type."""
    if type(tensor) is SparseTensor:
        values = convert_array(tensor.values, dtype)
        return SparseTensor(values, tensor.indices, list(tensor.shape.numpy()), tensor.name)
    return DerivedTensor(lambda: convert_array(tensor.numpy(), dtype), tensor, dtype)


def detached(tensor: Any) -> Any:
    """The same data under a name of its own, so that renaming it leaves the original alone."""
    dtype = tensor.dtype
    if type(tensor) is SparseTensor:
        return retyped(tensor, dtype)
    if dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.string_data(), shape=tensor.shape, name=tensor.name)
    dims = _shape_of(tensor).dims
    if math.prod(dims) > SMALL:
        return DerivedTensor(tensor.numpy, tensor, dtype)
    # Plain floats, which most tensors are, need none of onnx-ir's unpacking.
    raw = type(tensor) is ir.serde.TensorProtoTensor and dtype == FLOAT and tensor.raw.raw_data
    held = np.frombuffer(raw, "<f4").reshape(dims) if raw else tensor.numpy()
    return DerivedTensor(held.view, tensor, dtype)


class WeightFile:
    """An open file of weights. Reading rather than mapping keeps what was read out of memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream = path.open("rb", buffering=0)
        self._lock = threading.Lock()
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        weakref.finalize(self, self._stream.close)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, length: int) -> Array:
        buffer = np.empty(length, np.uint8)
        with self._lock:
            self._stream.seek(offset)
            done = 0
            while done < length and (count := self._stream.readinto(buffer.data[done:])):
                done += count
            if done < length or self._current_stamp() != self._stamp:
                raise AmpcError(f"{self.path} changed while its weights were still needed")
        return buffer

    def tensor(self, offset: int, like: Any) -> Any:
        dtype, dims, length = like.dtype, like.shape.numpy(), like.nbytes

        def load() -> Array:
            raw = self.read(offset, length)
            if dtype.bitwidth >= 8:
                return np.reshape(raw.view(dtype.numpy()), dims)
            packed = onnx.TensorProto(data_type=dtype, dims=dims, raw_data=raw.tobytes())
            return ir.serde.TensorProtoTensor(packed).numpy()

        return DerivedTensor(load, like)
