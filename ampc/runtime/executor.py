"""A model that is ready to run: on its real kernels on a GPU, and in emulation on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ampc.graph.query import element_type, name_of
from ampc.graph.tensors import FLOAT, Array, convert_array
from ampc.runtime.buffers import Buffer, wrapped
from ampc.runtime.cpu_pooling import speed_up_pools
from ampc.runtime.devices import Device
from ampc.runtime.emulate import emulated, holds_low
from ampc.runtime.seeds import seed_random_ops
from ampc.runtime.session import open_session, runtime_errors


class Executor:
    def __init__(
        self,
        model: ir.Model,
        device: Device,
        what: str,
        seed: int = 0,
        *,
        as_written: bool = False,
        fed: Mapping[str, Buffer] | None = None,
    ) -> None:
        """Takes ``model`` over. ``what`` names a run in errors.

        ``as_written`` leaves the model as it is: it is neither emulated nor optimized. ``fed``
        holds inputs that ``run_bound`` supplies by itself.
        """
        self.what, self._always_fed = what, dict(fed or {})
        self.inputs = [value for value in model.graph.inputs if value.name not in self._always_fed]
        self.input_names = frozenset(map(name_of, self.inputs))
        self.output_names = tuple(map(name_of, model.graph.outputs))
        self.is_random = seed_random_ops(model, seed)
        if device.emulates and not as_written:
            if holds_low(model):
                model, as_written = emulated(model, device.target), True
            else:
                speed_up_pools(model)
        self._fp32 = {value.name for value in model.graph.inputs if element_type(value) == FLOAT}
        self._session = open_session(model, device, as_written=as_written)

    def run(self, feeds: Mapping[str, Any], time_limit: float | None = None) -> dict[str, Any]:
        """Every output, on the host. Here, as in ``run_bound``, unread feeds are passed over."""
        given = {name: self._fed(name, feeds[name]) for name in feeds if name in self.input_names}
        options = ort.RunOptions()
        timer = threading.Timer(time_limit or 0, setattr, (options, "terminate", True))
        if time_limit is not None:
            timer.start()
        try:
            with runtime_errors(self.what):
                results = self._session.run(self.output_names, given, options)
        finally:
            timer.cancel()
        return dict(zip(self.output_names, results, strict=True))

    def run_bound(
        self,
        inputs: Mapping[str, Buffer | Array],
        outputs: Mapping[str, Buffer],
        fetch: Sequence[str] = (),
        capture: int | None = None,
    ) -> dict[str, Array]:
        """Fill ``outputs`` on the device, and bring only ``fetch`` to the host.

        On a device that captures, ``capture`` numbers the CUDA Graph of these very buffers.
        """
        options = ort.RunOptions()
        if capture is not None:
            options.add_run_config_entry("gpu_graph_id", str(capture))
        with runtime_errors(self.what):
            binding = self._session.io_binding()
            for name in fetch:
                binding.bind_output(name, "cpu")
            for name, buffer in outputs.items():
                binding.bind_ortvalue_output(name, buffer.value)
            bound = {
                name: item.value if isinstance(item, Buffer) else wrapped(self._fed(name, item))
                for name, item in inputs.items()
                if name in self.input_names
            }
            bound |= {name: buffer.value for name, buffer in self._always_fed.items()}
            for name, value in bound.items():
                binding.bind_ortvalue_input(name, value)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding, options)
            fetched = binding.get_outputs() if fetch else ()
            return {name: fetched[index].numpy().copy() for index, name in enumerate(fetch)}

    def bound(
        self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> Callable[[], None]:
        """A run on these buffers that does nothing else, for timing."""
        binding = self._bound_inputs(inputs)
        for name, buffer in outputs.items():
            binding.bind_ortvalue_output(name, buffer.value)

        def run() -> None:
            with runtime_errors(self.what):
                self._session.run_with_iobinding(binding)
                binding.synchronize_outputs()

        return run

    def output_shapes(self, inputs: Mapping[str, Buffer]) -> dict[str, list[int]]:
        binding = self._bound_inputs(inputs)
        with runtime_errors(self.what):
            for name in self.output_names:
                binding.bind_output(name, "cpu")
            self._session.run_with_iobinding(binding)
            shapes = [value.shape() for value in binding.get_outputs()]
        return dict(zip(self.output_names, shapes, strict=True))

    def _bound_inputs(self, inputs: Mapping[str, Buffer]) -> Any:
        with runtime_errors(self.what):
            binding = self._session.io_binding()
            for name, buffer in inputs.items():
                binding.bind_ortvalue_input(name, buffer.value)
            binding.synchronize_inputs()
        return binding

    def _fed(self, name: str, item: Any) -> Any:
        """An emulated 16-bit input is fp32."""
        return convert_array(item, FLOAT) if name in self._fp32 and hasattr(item, "dtype") else item
