"""What running a pipeline gives back."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx

from ampc.api.extend import load_plugins
from ampc.graph.io.load import SOURCES, ModelSource, load_model
from ampc.graph.io.save import output_files, save_model, to_proto
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.manager import Observer, collector_paused, provide
from ampc.passes.pipeline import Pipeline
from ampc.passes.undo import run_checked
from ampc.passes.verdict import review
from ampc.precision.plan_file import plan_text
from ampc.report.summary import Report, plan_of, ranges_of, summarize
from ampc.support.errors import AmpcError, AmpcWarning
from ampc.support.files import PathLike, write_text


class Result:
    """A model that passes have run on. Its weights are read from the source when it is saved."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @functools.cached_property
    def report(self) -> Report:
        with collector_paused():
            return summarize(self._context)

    @property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory. Over 2 GB, use ``save``."""
        return to_proto(self._context.model)

    def save(self, path: PathLike) -> None:
        """Write the model, whole or not at all. A training step gets its state file beside it."""
        with collector_paused():
            if step := self._context.find(facts.STEP):
                step.save(path)
            else:
                save_model(self._context.model, path)

    def save_plan(self, path: PathLike) -> None:
        """Write each node's precision and reason as JSON, which ``convert(plan=...)`` applies."""
        context = self._context
        if facts.PLAN in context.expired and not context.holds(facts.LOWERING):
            provide(context, facts.PLAN)
        plan = plan_of(context)
        if plan is None:
            raise AmpcError("there is no plan to save: no pass made one")
        pairs = (pair for options in context.options.values() for pair in options.items())
        were_set = {name: item for name, item in pairs if isinstance(item, int | dict) and item}
        text = plan_text(plan, context.settings.level, were_set)
        write_text(path, text, sources_of(self))

    def save_report(self, path: PathLike) -> None:
        """Write the report as one HTML file that needs no network."""
        from ampc.api.error_growth import trace_error_growth
        from ampc.report.html import conversion_page

        context = self._context
        growth = None if self.report.is_step else trace_error_growth(context)
        page = conversion_page(context.model, self.report, ranges_of(context), growth)
        write_text(path, page, sources_of(self))


def sources_of(result: Result) -> tuple[PathLike, ...]:
    found: tuple[PathLike, ...] = result._context.model.meta.get(SOURCES, ())
    return found


def files_of(result: Result, path: PathLike) -> list[Path]:
    """All that ``save`` writes."""
    step = result._context.find(facts.STEP)
    return list(step.files(path)) if step else output_files(result._context.model, path)


def execute(
    pipeline: Pipeline,
    model: ModelSource,
    progress: Callable[[str], None] | None = None,
    observe: Observer | None = None,
) -> Result:
    load_plugins(pipeline.plugins)
    with collector_paused():
        context = Context(load_model(model), pipeline.settings, progress or (lambda _: None))
        context.protect(*pipeline.plugins)
        context = run_checked(context, pipeline.calls, lambda: load_model(model), observe)
        review(context)
        if context.holds(facts.UPDATE):  # a pipeline need not list the pass that finishes a step
            provide(context, facts.STEP, observe)
    return Result(context)


def with_warnings(result: Result) -> Result:
    """Raise the result's warnings in Python, at the caller of the public function."""
    messages = list(result._context.warnings)
    if (check := result._context.find(facts.MEASUREMENT)) and not check.passed:
        messages.append(f"the result is above the tolerance: {check.failure}")
    for message in messages:
        warnings.warn(message, AmpcWarning, stacklevel=3)
    return result
