"""Running a pipeline for a command, and writing and showing what comes of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import typer

from ampc.api.result import execute, files_of, sources_of
from ampc.cli.common import print_json, status_line
from ampc.passes.manager import Observer
from ampc.passes.pipeline import Pipeline
from ampc.report.terminal import say
from ampc.report.text import show_report, show_timings
from ampc.support.errors import AmpcError
from ampc.support.files import check_outputs


def run_and_save(
    pipeline: Pipeline,
    model: Path,
    output: Path | None,
    as_json: bool,
    *,
    plan_file: Path | None = None,
    report_file: Path | None = None,
    other_inputs: Sequence[Path] = (),
    observe: Observer | None = None,
    timings: bool = False,
) -> None:
    if output is None:
        raise AmpcError("name the file to write with -o")
    extras = [path for path in (plan_file, report_file) if path is not None]
    check_outputs([output, *extras], [model, *other_inputs])  # before the slow part
    with status_line() as progress:
        result = execute(pipeline, model, progress, observe)
        written = [*reversed(files_of(result, output)), *extras]
        check_outputs(written, [*sources_of(result), *other_inputs])
        progress("save")
        result.save(output)
        if plan_file is not None:
            result.save_plan(plan_file)
        if report_file is not None:
            result.save_report(report_file)
    report = result.report
    if as_json:
        print_json({"output": str(output), "files": list(map(str, written)), **report.to_dict()})
    else:
        if timings:
            show_timings(report)
        show_report(report)
        say(f"wrote     {', '.join(map(str, written))}")
    if report.check is not None and not report.passed:
        say(f"error: the result is outside the tolerance: {report.check.failure}", stderr=True)
        raise typer.Exit(1)
