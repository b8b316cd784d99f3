"""Tensors that stay on a device, and graphs that run on them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ampc.graph.query import name_of
from ampc.graph.tensors import FLOAT, LOW, Array, convert_array
from ampc.runtime import providers
from ampc.runtime.cpu_pooling import speed_up_pools
from ampc.runtime.devices import Device
from ampc.runtime.emulate import emulated, holds_low
from ampc.runtime.seeds import seed_random_ops
from ampc.runtime.session import open_session, runtime_errors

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


class Program:
    """A graph that is ready to run, in emulation if it holds 16-bit values and has no GPU."""

    def __init__(self, model: ir.Model, device: Device, what: str, seed: int = 0) -> None:
        """Takes ``model`` over. ``what`` names it in errors."""
        self.what = what
        self.inputs = list(model.graph.inputs)
        self.output_names = frozenset(map(name_of, model.graph.outputs))
        self.input_names = frozenset(map(name_of, self.inputs))
        seed_random_ops(model, seed)
        emulates = device.emulates and holds_low(model)
        if device.emulates and not emulates:
            speed_up_pools(model)
        self._widened = {v.name for v in self.inputs if emulates and v.dtype in LOW}
        self._session = open_session(
            emulated(model, device.target) if emulates else model, device, as_written=emulates
        )

    def run(
        self,
        inputs: Mapping[str, Buffer | Array],
        outputs: Mapping[str, Buffer],
        fetch: Sequence[str] = (),
    ) -> dict[str, Array]:
        """Fill ``outputs``, and bring ``fetch`` to the host. Unread inputs are passed over."""
        with runtime_errors(self.what):
            binding = self._session.io_binding()
            for name in fetch:
                binding.bind_output(name, "cpu")
            for name, buffer in outputs.items():
                binding.bind_ortvalue_output(name, buffer.value)
            bound = {
                name: self._fed(name, inputs[name]) for name in inputs if name in self.input_names
            }
            for name, value in bound.items():
                binding.bind_ortvalue_input(name, value)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            fetched = binding.get_outputs() if fetch else ()
            return {name: fetched[index].numpy().copy() for index, name in enumerate(fetch)}

    def _fed(self, name: str, item: Buffer | Array) -> Any:
        if isinstance(item, Buffer):
            return item.value
        return wrapped(convert_array(item, FLOAT) if name in self._widened else item)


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
