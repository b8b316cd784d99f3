"""Running a model for its numbers: truly on a GPU, and by emulation on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, hand_over_name, make_input, set_element_type
from ampc.graph.query import element_type, graphs, name_of
from ampc.graph.tensors import FLOAT, FLOATS, LOW, SMALL, Array, convert_array
from ampc.runtime.devices import Device
from ampc.runtime.emulate import emulated, holds_low
from ampc.runtime.seeds import seed_random_ops
from ampc.runtime.session import open_session, run_within, runtime_errors

Feeds = Mapping[str, Any]


def runnable(model: ir.Model, device: Device) -> ir.Model:
    """A copy for ``device`` whose inputs and outputs are never 16-bit."""
    if device.emulates:
        return emulated(model, device.target) if holds_low(model) else copy_model(model)
    copy = copy_model(model)
    for value in copy.graph.inputs:
        if (dtype := element_type(value)) in LOW and value.const_value is None:
            uses = value.uses()
            set_element_type(value, FLOAT)
            narrow = Builder(copy, before=next(iter(copy.graph), None)).Cast(value, to=dtype)
            for reader, index in uses:
                reader.replace_input_with(index, narrow.value)
    for index, value in enumerate(copy.graph.outputs):
        if element_type(value) in LOW:
            wide = Builder(copy).Cast(value, to=FLOAT).value
            hand_over_name(copy, value, wide, "/low")
            copy.graph.outputs[index] = wide
    return copy


class Runner:
    """Runs a normalized model. Random ops draw the same noise on every run, in every Runner."""

    def __init__(
        self, model: ir.Model, device: Device, *, prepared: bool = False, as_written: bool = False
    ) -> None:
        """``prepared`` says that ``model`` came from ``runnable`` and may be changed."""
        self._model = model if prepared else runnable(model, device)
        self._device = device
        # Emulation must run as written; on a GPU the point is to see the provider's own fusions.
        self._as_written = as_written or device.emulates
        self._is_random = seed_random_ops(self._model, 0)
        self._inputs = {name_of(value): element_type(value) for value in self._model.graph.inputs}
        self._weights = _feed_weights(self._model) if device.emulates else {}
        self._session = self._open()
        self._has_run = False

    def _open(self) -> Any:
        return open_session(self._model, self._device, as_written=self._as_written)

    def run(self, feeds: Feeds, time_limit: float | None = None) -> dict[str, Any]:
        if self._is_random and self._has_run:  # generators live in the session
            self._session = self._open()
        self._has_run = True
        given = {
            name: convert_array(item, FLOAT)
            if self._inputs[name] == FLOAT and _is_array(item)
            else item
            for name, item in feeds.items()
            if name in self._inputs
        }
        names = [name_of(value) for value in self._model.graph.outputs]
        with runtime_errors("the model fails on these inputs"):
            if time_limit is None:
                results = self._session.run(names, self._weights | given)
            else:
                results = run_within(time_limit, self._session, names, self._weights | given)
        return dict(zip(names, results, strict=True))


def _is_array(item: Any) -> bool:
    return hasattr(item, "dtype")


def _feed_weights(model: ir.Model) -> dict[str, Array]:
    """Turn large weights into inputs, which the session neither copies nor limits to 2 GB."""
    weights = {}
    for graph in list(graphs(model.graph)):
        for name, value in list(graph.initializers.items()):
            tensor = value.const_value
            if tensor is None or tensor.size <= SMALL or tensor.dtype not in FLOATS:
                continue
            if graph is not model.graph:
                if value.is_graph_output() or value.is_graph_input():
                    continue
                del graph.initializers[name]
            weights[name] = tensor.numpy()
            make_input(model.graph, value)
    return weights
