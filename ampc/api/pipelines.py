"""Running a pipeline of one's own."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ampc.api.extend import load_plugins
from ampc.api.result import Result, execute, with_warnings
from ampc.graph.load import ModelSource
from ampc.passes.pipeline import Pipeline, parse_calls, read_pipeline
from ampc.support.errors import AmpcError
from ampc.support.files import PathLike
from ampc.support.settings import Settings

Passes = PathLike | Sequence[str | Mapping[str, Any]]


def run_passes(
    model: ModelSource,
    passes: Passes,
    *,
    dtype: str | None = None,
    level: str | None = None,
    target: str | None = None,
) -> Result:
    """Run passes on a copy of ``model``. Those that a pass needs, and the list lacks, run first.

    ``passes`` is a pipeline file, names separated by commas, or a list in which each item is a name
    or a dict of ``name`` and options. The keywords override the file's settings.
    """
    pipeline = own_pipeline(passes, dtype=dtype, level=level, target=target)
    return with_warnings(execute(pipeline, model))


def pipeline_file(passes: Passes) -> Path | None:
    if isinstance(passes, str):
        return Path(passes) if passes.lower().endswith(".toml") or "/" in passes else None
    return Path(passes) if isinstance(passes, os.PathLike) else None


def own_pipeline(passes: Passes, **overrides: str | None) -> Pipeline:
    if (file := pipeline_file(passes)) is not None:
        pipeline = read_pipeline(file, load_plugins)
    elif isinstance(passes, str | os.PathLike):
        names = [name.strip() for name in str(passes).split(",") if name.strip()]
        pipeline = Pipeline(Settings(), parse_calls(names))
    else:
        pipeline = Pipeline(Settings(), parse_calls(passes))
    if not pipeline.calls:
        raise AmpcError("no passes were named; 'ampc run-passes --list' shows them")
    given = {name: word for name, word in overrides.items() if word is not None}
    return replace(pipeline, settings=replace(pipeline.settings, **given))
