"""Describing a lowered model, or what lowering would make of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ampc.api.extend import load_plugins
from ampc.graph.io.load import ModelSource
from ampc.graph.ops import HEAVY
from ampc.graph.query import element_type, name_of, nodes, op_name, results
from ampc.graph.tensors import FLOAT, LOW, dtype_name
from ampc.passes.context import Context
from ampc.passes.manager import load_normalized
from ampc.passes.pipeline import Pipeline
from ampc.passes.undo import run_checked
from ampc.passes.verdict import review
from ampc.precision.choices import matching_nodes
from ampc.precision.record import read_record
from ampc.report.summary import Report, summarize
from ampc.support.settings import Settings


def explain(
    source: ModelSource,
    pipeline: Pipeline,
    patterns: Sequence[str],
    replan: bool,
    progress: Callable[[str], None],
) -> tuple[Report, bool]:
    """A report whose nodes are those that ``patterns`` match, and whether it is of a new plan."""
    model = load_normalized(source)
    settings = None if replan else _lowered_with(model)
    context = Context(model, settings or pipeline.settings, progress)
    if settings is None:
        load_plugins(pipeline.plugins)
        context = run_checked(context, pipeline.calls, lambda: load_normalized(source))
        review(context)
    report = summarize(context)
    if patterns:
        chosen = matching_nodes(context.model, patterns, "--node")
        names = {name_of(node.outputs[0]) for node in chosen}
        report = replace(report, nodes=[row for row in report.nodes if row.result in names])
    return report, settings is None


def _lowered_with(model: ir.Model) -> Settings | None:
    if record := read_record(model):
        return Settings(record.dtype, record.level, record.target)
    heavy = [node for node in nodes(model.graph) if op_name(node) in HEAVY]
    types = {element_type(value) for node in heavy for value in results(node)}
    low = sorted(dtype for dtype in LOW if dtype in types)
    return Settings(dtype_name(low[0])) if low and FLOAT not in types else None
