"""Tensors that stay on a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ampc.graph.tensors import FLOAT, LOW, Array, convert_array
from ampc.runtime import providers
from ampc.runtime.devices import Device
from ampc.runtime.pool import open_pool
from ampc.runtime.session import runtime_errors

_ALIGNMENT = 64  # as ONNX Runtime aligns its own tensors


class Buffer:
    """A preallocated tensor. On the CPU a 16-bit one is held, rounded, in fp32."""

    def __init__(self, device: Device, dtype: ir.DataType, shape: Sequence[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self._host: Array | None = None
        if device.emulates:
            self._host = _aligned(FLOAT if dtype in LOW else dtype, self.shape)
            self.value = wrapped(self._host)
        else:
            with runtime_errors("allocating on the device"):
                if device.is_pooled:
                    open_pool(device.name, device.index)
                allocate = (
                    providers.webgpu_anchor().create_ortvalue_from_shape_and_type
                    if device.name == "webgpu"
                    else ort.OrtValue.ortvalue_from_shape_and_type
                )
                self.value = allocate(shape, int(dtype), device.name, device.index)

    def read(self) -> Array:
        """The contents. On the CPU this is the buffer itself, which later steps overwrite."""
        if self._host is not None:
            return self._host
        array = np.empty(self.shape, self.dtype.numpy())
        with runtime_errors("copying from the device"):
            _copy(self.value, wrapped(array))
        return array

    def write(self, data: Any) -> None:
        if data is self._host:
            return
        array = convert_array(data, self.dtype).reshape(self.shape)
        if self._host is not None:
            self._host[...] = array
        else:
            with runtime_errors("copying to the device"):
                _copy(wrapped(np.require(array, requirements="C")), self.value)

    def number(self) -> float:
        return float(self.read().item())


def _copy(source: Any, destination: Any) -> None:
    if "webgpu" in (source.device_name(), destination.device_name()):
        ort.copy_tensors([source], [destination])
    else:
        destination.update_inplace(source)


def wrapped(array: Array) -> Any:
    """An OrtValue over the array's own memory: the only way in and out for bfloat16."""
    dtype = ir.DataType.from_numpy(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(dtype))


def _aligned(dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
    length = math.prod(shape) * dtype.numpy().itemsize
    raw = np.zeros(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + length].view(dtype.numpy()).reshape(shape)
