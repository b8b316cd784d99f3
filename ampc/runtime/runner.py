"""Running a model to compare its numbers: fp32 in and out, and the same noise each time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, hand_over_name, make_input, set_element_type
from ampc.graph.query import element_type, graphs
from ampc.graph.tensors import FLOAT, FLOATS, LOW, SMALL, Array
from ampc.runtime.devices import Device
from ampc.runtime.emulate import emulated, holds_low
from ampc.runtime.executor import Executor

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
        model = model if prepared else runnable(model, device)
        self._weights = _feed_weights(model) if device.emulates else {}
        # On a GPU the point is to see the provider's own fusions.
        self._open = functools.partial(
            Executor,
            model,
            device,
            "the model fails on these inputs",
            as_written=as_written or device.emulates,
        )
        self._executor, self._has_run = self._open(), False

    def run(self, feeds: Feeds, time_limit: float | None = None) -> dict[str, Any]:
        if self._executor.is_random and self._has_run:  # generators live in the session
            self._executor = self._open()
        self._has_run = True
        return self._executor.run({**self._weights, **feeds}, time_limit)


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
