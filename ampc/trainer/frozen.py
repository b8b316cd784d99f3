"""Large frozen weights, held once on the device for all of a Trainer's sessions."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.edit import make_input
from ampc.graph.query import name_of, op_name
from ampc.graph.tensors import FLOAT, FLOATS, detached, is_constant
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import Device

_FEWEST_ELEMENTS = 2**16
_PRODUCTS = frozenset({"MatMul", "Gemm"})


class FrozenWeights:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, Buffer] = {}

    def taken_from(self, model: ir.Model) -> dict[str, Buffer]:
        """Make inputs of such weights in a part of the step, and return what to feed them."""
        taken = {}
        for value in [value for value in model.graph.initializers.values() if self._suits(value)]:
            name, tensor = name_of(value), detached(value.const_value)
            if name not in self._buffers:
                buffer = Buffer(self._device, tensor.dtype, tensor.shape.numpy())
                buffer.write(tensor.numpy())
                self._buffers[name] = buffer
            taken[name] = self._buffers[name]
            make_input(model.graph, value)
        return taken

    def _suits(self, value: ir.Value) -> bool:
        """Emulation would round a 16-bit input on every run."""
        types = (FLOAT,) if self._device.emulates else FLOATS
        return (
            is_constant(value)
            and value.dtype in types
            and value.const_value.size >= _FEWEST_ELEMENTS  # type: ignore[union-attr]
            and all(_gains_nothing_from_a_constant(*use) for use in value.uses())
        )


def _gains_nothing_from_a_constant(reader: ir.Node, position: int) -> bool:
    """Others, such as a convolution, are folded or laid out anew when the session starts."""
    if op_name(reader) == "Transpose":
        return all(op_name(node) in _PRODUCTS for node in reader.outputs[0].consumers())
    is_table = op_name(reader) == "Gather" and position == 0
    return is_table or op_name(reader) in _PRODUCTS
