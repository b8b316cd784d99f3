"""Running a pipeline of one's own."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ampc.api.extend import load_plugins
from ampc.api.result import Result, execute, with_warnings
from ampc.graph.io.load import ModelSource
from ampc.passes.pipeline import Pipeline, checked_call, parse_calls, read_pipeline
from ampc.passes.registry import find_pass
from ampc.support.errors import AmpcError
from ampc.support.files import PathLike
from ampc.support.settings import Settings, choose_device, default_target

Passes = PathLike | Pipeline | Sequence[str | Mapping[str, Any]]


def run_passes(
    model: ModelSource,
    passes: Passes,
    *,
    dtype: str | None = None,
    level: str | None = None,
    target: str | None = None,
    device: str = "auto",
) -> Result:
    """Run passes on a copy of ``model``. Those that a pass needs, and the list lacks, run first.

    ``passes`` is a pipeline file, names separated by commas, or a list in which each item is a name
    or a dict of ``name`` and options. The keywords override the file's settings.
    """
    pipeline = own_pipeline(passes, device, dtype=dtype, level=level, target=target)
    return with_warnings(execute(pipeline, model))


def pipeline_file(passes: Passes) -> Path | None:
    if isinstance(passes, str):
        return Path(passes) if passes.lower().endswith(".toml") or "/" in passes else None
    return Path(passes) if isinstance(passes, os.PathLike) else None


def own_pipeline(passes: Passes, device: str = "auto", **overrides: str | None) -> Pipeline:
    load_plugins()
    defaults = Settings(target=default_target(device))
    if isinstance(passes, Pipeline):
        pipeline = passes
    elif (file := pipeline_file(passes)) is not None:
        pipeline = read_pipeline(file, load_plugins, defaults)
    elif isinstance(passes, str | os.PathLike):
        names = [name.strip() for name in str(passes).split(",") if name.strip()]
        pipeline = Pipeline(defaults, parse_calls(names))
    elif isinstance(passes, list | tuple):
        pipeline = Pipeline(defaults, parse_calls(passes))
    else:
        raise AmpcError(f"passes must be a list, a string or a path, not {type(passes).__name__}")
    if not pipeline.calls:
        raise AmpcError("no passes were named; 'ampc run-passes --list' shows them")
    if choose_device(device) != "auto" and any(c.name == "calibrate" for c in pipeline.calls):
        pipeline = with_option(pipeline, "calibrate", "device", choose_device(device))
    given = {name: word for name, word in overrides.items() if word is not None}
    return replace(pipeline, settings=replace(pipeline.settings, **given))


def with_option(pipeline: Pipeline, name: str, option: str, value: Any) -> Pipeline:
    """The pipeline, with an option set wherever it lists the pass ``name``."""
    wanted = find_pass(name).name
    if all(call.name != wanted for call in pipeline.calls):
        raise AmpcError(f"{option!r} is for the pass {wanted!r}, which the pipeline does not list")
    calls = [
        checked_call(wanted, {**call.options, option: value}) if call.name == wanted else call
        for call in pipeline.calls
    ]
    return replace(pipeline, calls=calls)
