"""The work of 'ampc compile', apart from its flags so that --help need not import it."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from ampc.api.decorate import decorate, finished_step
from ampc.api.result import execute, sources_of
from ampc.cli.common import print_json, status_line
from ampc.cli.compile_settings import read_settings
from ampc.data.feeds import Feeds, read_batches
from ampc.report.terminal import say, show_table, show_warnings
from ampc.report.text import show_report
from ampc.step.manifest import GOOD_STEPS
from ampc.step.step import Step, state_path
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.support.files import check_outputs
from ampc.training.importers.origins import module_of


def run(flags: Mapping[str, Any]) -> None:
    for_decorate, for_minimize = read_settings(flags)
    with warnings.catch_warnings(action="ignore", category=AmpcWarning):
        amp = decorate(**for_decorate)  # its warnings are shown with the report's
    pipeline = dataclasses.replace(amp.pipeline(**for_minimize), plugins=flags["plugin"] or ())
    if flags["print_pipeline"]:
        show_warnings(amp.cautions)
        print(pipeline.to_toml(), end="")
        return
    output: Path | None = flags["output"]
    if output is None:
        raise AmpcError("name the step to write with -o")
    extras = [flags["report"]] if flags["report"] else []
    inputs = [path for path in (flags["model"], flags["config"], flags["weights"]) if path]
    check_outputs([output, state_path(output), *extras], inputs)  # before the slow part
    with status_line() as progress:
        result = execute(pipeline, flags["model"], progress)
        step = finished_step(result, amp.cautions)
        written = [*reversed(step.files(output)), *extras]
        check_outputs(written, [*inputs, *sources_of(result)])
        progress("save")
        step.save(output)
        for path in extras:
            result.save_report(path)
    batch = _first_batch(step, for_minimize.get("data"))
    peak = step.peak_memory(batch)
    if flags["as_json"]:
        summary = {**_summary(step, output), "peak_bytes": peak}
        print_json({"output": str(output), **summary, **step.report.to_dict()})
    else:
        _show_parameters(step)
        for line in _lines(step):
            say(line)
        if peak is not None:
            say(_memory_line(peak, batch))
        show_report(step.report)
        say(f"wrote     {', '.join(map(str, written))}")
    if not step.report.passed:
        say("error: the gradient is not within the tolerance", stderr=True)
        raise typer.Exit(1)


def _first_batch(step: Step, data: Any) -> Feeds:
    """Empty without data that fits. Data for compiling need not hold the labels."""
    labels = step.manifest.objective and step.manifest.objective.labels
    inputs = step.data_inputs
    for wanted in (inputs, [value for value in inputs if value.name != labels]) if data else ():
        with contextlib.suppress(AmpcError):
            return next(read_batches(data, wanted))
    return {}


def _memory_line(peak: int, batch: Feeds) -> str:
    shape = next((item.shape for item in batch.values() if getattr(item, "shape", ())), ())
    where = f", with a batch of {' x '.join(map(str, shape))}" if shape else ""
    megabytes = f"{peak / 1e6:,.0f}" if peak >= 1e7 else f"{peak / 1e6:.2g}"
    return f"memory    about {megabytes} MB at the peak of training on a GPU{where}"


def _summary(step: Step, output: Path) -> dict[str, Any]:
    manifest = step.manifest
    return {
        "state_file": str(state_path(output)),
        "loss": manifest.loss,
        "inputs": [value.name for value in step.data_inputs],
        "optimizer": manifest.optimizer,
        "learning_rate": _start(step, manifest.learning_rate),
        "loss_scale": _start(step, manifest.loss_scale) or 1.0,
        "dynamic_loss_scaling": GOOD_STEPS in manifest.counters,
        "parameters": {name: list(p.shape) for name, p in manifest.parameters.items()},
        "modules": _modules(step),
        "paths": manifest.paths,
        "adapted": list(manifest.lora.modules) if manifest.lora else [],
        "frozen": list(step.not_trained),
        "constants": step.constants,
        "statistics": list(manifest.statistics),
        "fingerprint": manifest.fingerprint,
    }


def _start(step: Step, name: str | None) -> float | None:
    """By way of text, so that float32's 0.1 reads 0.1."""
    return None if name is None else float(str(step.state[name].numpy()))


def _path(step: Step, name: str) -> str:
    return step.manifest.paths.get(name, (name,))[0]


def _modules(step: Step) -> dict[str, list[str]]:
    """The trained tensors, by the module that each belongs to."""
    modules = defaultdict(list)
    for name in step.manifest.parameters:
        modules[module_of(_path(step, name))].append(name)
    return {module: modules[module] for module in sorted(modules, key=_with_numbers_in_order)}


def _with_numbers_in_order(module: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in module.split(".")]


def _show_parameters(step: Step) -> None:
    parameters, rows = step.manifest.parameters, []
    adapters = step.manifest.lora.modules if step.manifest.lora else {}
    shown = {name for adapter in adapters.values() for name in (adapter.down, adapter.up)}
    for module, adapter in adapters.items():
        pair = [parameters[name] for name in (adapter.up, adapter.down) if name in parameters]
        shapes = ", ".join(" x ".join(map(str, parameter.shape)) for parameter in pair)
        rows.append((f"{module} (LoRA)", shapes, sum(parameter.size for parameter in pair)))
    for module, names in _modules(step).items():
        if shown.issuperset(names):
            continue
        total = sum(parameters[name].size for name in names)
        if module:
            rows.append((module, "", total))
        for name in sorted(names, key=lambda name: -parameters[name].size):
            path, *tied = step.manifest.paths.get(name, (name,))
            label = " = ".join([path, *tied]) + ("" if name in (path, *tied) else f" ({name})")
            shape = " x ".join(map(str, parameters[name].shape)) or "scalar"
            rows.append((f"  {label}" if module else label, shape, parameters[name].size))
    show_table(("trained", "shape", "elements"), rows)
    say("")


def _constants(step: Step) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in step.constants.items():
        by_reason[reason].append(_path(step, name))
    for reason, names in by_reason.items():
        yield f"constant  {listing(names)}: {reason}"


def _lines(step: Step) -> Iterator[str]:
    manifest, objective = step.manifest, step.manifest.objective
    total = sum(parameter.size for parameter in manifest.parameters.values())
    yield f"trained   {total:,} elements in {len(manifest.parameters)} tensors"
    if lora := manifest.lora:
        yield f"adapters  {len(lora.modules)}, of rank {lora.rank} and alpha {lora.alpha:g}"
    if step.not_trained:
        yield f"frozen    {listing(_path(step, name) for name in step.not_trained)}"
    yield from _constants(step)
    if manifest.statistics:
        yield f"state     {listing(manifest.statistics)}"
    loss = f"{objective.kind} of {objective.prediction}" if objective else manifest.loss
    yield f"loss      {loss}, from {', '.join(str(value.name) for value in step.data_inputs)}"
    rate = _start(step, manifest.learning_rate)
    update = "the model's own" if rate is None else f"{manifest.optimizer} at a rate of {rate:g}"
    yield f"update    {update}"
    kind = "dynamic, from" if GOOD_STEPS in manifest.counters else "fixed at"
    yield f"scale     {kind} {_start(step, manifest.loss_scale) or 1:g}"
