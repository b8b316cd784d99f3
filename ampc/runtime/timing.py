"""Timing models on a real device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.query import element_type, name_of
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import Device
from ampc.runtime.executor import Executor
from ampc.support.errors import AmpcError

Run = Callable[[], None]
"""Returns once the device has finished."""


@dataclass(frozen=True)
class Times:
    """In milliseconds. Half of the runs took from ``low`` to ``high``."""

    median: float
    low: float
    high: float


def ready_to_run(model: ir.Model, device: Device, feeds: Mapping[str, Any], what: str) -> Run:
    """Takes ``model`` over. Its inputs and outputs stay on the device."""
    inputs = {}
    for value in (value for value in model.graph.inputs if value.name in feeds):
        array = feeds[name_of(value)]
        inputs[name_of(value)] = buffer = Buffer(device, _number_type(value, what), np.shape(array))
        buffer.write(array)
    types = {name_of(value): _number_type(value, what) for value in model.graph.outputs}
    executor = Executor(model, device, what)
    shapes = executor.output_shapes(inputs)
    outputs = {name: Buffer(device, dtype, shapes[name]) for name, dtype in types.items()}
    run = executor.bound(inputs, outputs)
    if device.name != "webgpu":
        return run
    smallest = min(outputs.values(), key=lambda buffer: np.prod(buffer.shape) or np.inf)

    def run_and_wait() -> None:
        run()
        smallest.read()  # WebGPU waits for its queue only when a result is read

    return run_and_wait


def _number_type(value: ir.Value, what: str) -> ir.DataType:
    dtype = element_type(value)
    if dtype is None or type(value.type) is not ir.TensorType or dtype == ir.DataType.STRING:
        raise AmpcError(f"{what}: {name_of(value)!r} is no tensor of numbers, as a device needs")
    return dtype


def time_in_turns(runs: Sequence[Run], turns: int, warm_up: int) -> list[Times]:
    """Each turn runs them all, from another one on, so that a slow spell falls on all alike."""
    seconds: list[list[float]] = [[] for _ in runs]
    for turn in range(warm_up + turns):
        for place in range(len(runs)):
            index = (turn + place) % len(runs)
            start = time.perf_counter()
            runs[index]()
            seconds[index].append(time.perf_counter() - start)
    quartiles = (statistics.quantiles(own[warm_up:], method="inclusive") for own in seconds)
    return [Times(1e3 * median, 1e3 * low, 1e3 * high) for low, median, high in quartiles]
