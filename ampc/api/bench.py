"""Timing models or steps side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.decoding.feeds import model_batches
from ampc.data.feeds import Feeds, conform, read_batches
from ampc.graph.edit import copy_model
from ampc.graph.query import element_type, values
from ampc.graph.tensors import Array
from ampc.passes.manager import load_normalized
from ampc.precision.record import read_record
from ampc.runtime import providers
from ampc.runtime.calibration import CannotRun, record_baseline
from ampc.runtime.compare import compare_output, relative_error
from ampc.runtime.devices import Device, emulating, resolve_device
from ampc.runtime.emulate import holds_low
from ampc.runtime.runner import Runner
from ampc.runtime.timing import Run, Times, ready_to_run, time_in_turns
from ampc.step.manifest import METADATA_KEY
from ampc.step.step import Step
from ampc.support.errors import AmpcError, require_count
from ampc.support.files import PathLike
from ampc.support.settings import choose_device
from ampc.trainer.batches import prepared
from ampc.trainer.step_graphs import whole_step
from ampc.trainer.trainer import Trainer

_MOST_SKIPS = 64


@dataclass(frozen=True)
class Timed:
    path: str
    times: Times
    error: float
    """Against the first: of a model's worst output, or of a step's gradient."""
    problem: str | None = None
    """Why the error is infinite."""


@dataclass(frozen=True)
class Timings:
    device: str
    hardware: str
    shapes: dict[str, tuple[int, ...]]
    results: list[Timed]
    notes: list[str]


def bench(
    paths: Sequence[PathLike], data: Any, device: str, runs: int, warm_up: int,
    progress: Callable[[str], None] = lambda _: None,
) -> Timings:  # fmt: skip
    """Time each file on the first batch of ``data``, or on synthetic inputs."""
    require_count("runs", runs, least=2)
    require_count("warm-up", warm_up, least=0)
    names, models = [str(path) for path in paths], [load_normalized(path) for path in paths]
    are_steps = {METADATA_KEY in model.metadata_props for model in models}
    if len(are_steps) > 1:
        raise AmpcError("models and training steps cannot be timed against each other")
    chosen, notes = _real_device(device, dict(zip(names, models, strict=True))), list[str]()
    for name, model in zip(names, models, strict=True):
        record = read_record(model)
        if record and holds_low(model) and record.target not in (chosen.name, "onnx"):
            notes.append(f"{name} is for {record.target}, but these are {chosen.title}'s kernels")
    if are_steps.pop():
        steps = [Step.load(path) for path in paths]
        feeds = _step_batch(steps[0], data)
        entries = _steps(names, steps, feeds, chosen)
    else:
        feeds = _model_batch(models[0], data, notes)
        entries = _models(names, models, feeds, chosen)
    progress("loading and comparing")
    ready = list(entries)
    progress(f"timing {runs} turns")
    times = time_in_turns([run for run, _, _ in ready], runs, warm_up)
    results = [
        Timed(name, own, error, problem)
        for name, own, (_, error, problem) in zip(names, times, ready, strict=True)
    ]
    shapes = {name: np.shape(array) for name, array in feeds.items()}
    hardware = providers.hardware_name(chosen.name, chosen.index)
    return Timings(chosen.name, hardware, shapes, results, notes)


def _real_device(word: str, models: Mapping[str, ir.Model]) -> Device:
    """One whose times mean something for these models."""
    tensors = (value for model in models.values() for value in values(model.graph))
    has_bfloat16 = any(element_type(value) == ir.DataType.BFLOAT16 for value in tensors)
    targets = {record.target for model in models.values() if (record := read_record(model))}
    target = "webgpu" if targets == {"webgpu"} else "cuda"
    device = resolve_device(word, target, "bfloat16" if has_bfloat16 else "float16")
    if device.is_software:
        raise AmpcError(
            "the WebGPU adapter is software, not a GPU, so its times would mean nothing; "
            "'ampc check --device webgpu' gives the errors"
        )
    low = [name for name, model in models.items() if holds_low(model)]
    if device.emulates and low:
        why = f"the CPU only emulates the 16 bits of {low[0]}, so its time would mean nothing"
        if choose_device(word) == "auto":
            why = f"no GPU was found ('ampc doctor' says why), and {why}"
        raise AmpcError(f"{why}; 'ampc check' gives the errors")
    return device


def _model_batch(model: ir.Model, data: Any, notes: list[str]) -> Feeds:
    if data is not None:
        return next(iter(model_batches(data, model, notes.append)))
    try:
        baseline = record_baseline(copy_model(model), None, emulating(), lambda _: None)
    except CannotRun as error:
        raise AmpcError(f"give the inputs with --data, since {error}") from error
    notes.append("the inputs are synthetic and small; --data times the sizes that you will use")
    return dict(baseline.batch(0)[0])


def _step_batch(step: Step, data: Any) -> Feeds:
    if data is None:
        raise AmpcError("a step is timed on a batch with its labels: give one with --data")
    return next(iter(read_batches(data, step.data_inputs)))


def _models(
    names: Sequence[str], models: Sequence[ir.Model], feeds: Feeds, device: Device
) -> Iterator[tuple[Run, float, str | None]]:
    expected: dict[str, Any] = {}
    for name, model in zip(names, models, strict=True):
        try:
            own = conform(feeds, model.graph.inputs)
            outputs = Runner(model, device).run(own)
        except AmpcError as error:
            raise AmpcError(f"{name}: {error}") from error
        expected = expected or outputs
        if missing := [key for key in expected if key not in outputs]:
            raise AmpcError(f"{name} has no output {missing[0]!r}, which {names[0]} has")
        found = (compare_output(key, expected[key], outputs[key], 1.0) for key in expected)
        worst = max(found, key=lambda output: output.error)
        problem = worst.problem and f"{worst.name} {worst.problem}"
        yield ready_to_run(model, device, own, name), worst.error, problem


def _steps(
    names: Sequence[str], steps: Sequence[Step], feeds: Feeds, device: Device
) -> Iterator[tuple[Run, float, str | None]]:
    """Every run starts from the stored state, so that all do the same work."""
    expected: dict[str, Array] = {}
    for name, step in zip(names, steps, strict=True):
        found = settled_gradients(step, feeds, device.name)
        expected = expected or found
        error, problem = math.inf, "it trains other parameters"
        if _sizes(found) == _sizes(expected):
            flat = (np.concatenate([g[key].ravel() for key in expected]) for g in (expected, found))
            error, problem = relative_error(*flat), "its gradient is not finite"
        state = {key: tensor.numpy() for key, tensor in step.state.items()}
        own = prepared(feeds, step.data_inputs, step.manifest) | state
        run = ready_to_run(whole_step(step), device, own, name)
        yield run, error, problem if error == math.inf else None


def _sizes(gradients: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in gradients.items()}


def settled_gradients(step: Step, feeds: Feeds, device: str) -> dict[str, Array]:
    """At the first loss scale that does not overflow. A skipped step changes no parameter."""
    trainer = Trainer(step, device)
    gradients = trainer.gradients(feeds)
    for _ in range(_MOST_SKIPS):
        scale = trainer.loss_scale
        if all(np.isfinite(array).all() for array in gradients.values()):
            break
        trainer.step(feeds)
        if trainer.loss_scale != scale:
            gradients = trainer.gradients(feeds)
    return gradients
