"""Writing out the ops that a runtime cannot load, by any means that ampc or the standard has."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from ampc.autodiff.expand import function_body
from ampc.autodiff.table import EXPANSIONS
from ampc.graph.edit import prune
from ampc.graph.older_opsets import bound_ir_version, drop_unused_domains, lacks_op, lower_opset
from ampc.graph.opset import opset_of
from ampc.graph.query import nodes
from ampc.rewrite.decompositions.norms import layer_norm_in_parts
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.legalize import why_refused
from ampc.rewrite.rule import DECOMPOSE, Rewrite, of_stage
from ampc.targets import Target


def write_out_refused(model: ir.Model, target: Target, journal: Journal, is_cast: bool) -> bool:
    """For a target that cannot fall back. Until the model ``is_cast``, any float type will do."""
    of_runtimes = dict.fromkeys(found for op, found in EXPANSIONS.items() if "." in op)
    rewrites = dict.fromkeys([*of_stage(DECOMPOSE), *of_runtimes, function_body])
    return _sweep(model, rewrites, lambda node: why_refused(model, target, node, is_cast), journal)


def bound_opset(model: ir.Model, version: int) -> bool:
    """Bring the opset and the IR version down to a bound. Whether the opset had to change."""
    current = opset_of(model)
    if current > version:
        rewrites = [layer_norm_in_parts, function_body]
        _sweep(model, rewrites, lambda node: lacks_op(node, current, version))
        lower_opset(model, version)
    bound_ir_version(model, version)
    drop_unused_domains(model)
    return current > version


def _sweep(
    model: ir.Model,
    rewrites: Iterable[Rewrite],
    wanted: Callable[[ir.Node], object],
    journal: Journal | None = None,
) -> bool:
    """What one node is written in may have to be written out in turn."""
    driver, tried = Driver(model, rewrites, journal), set[ir.Node]()
    while pending := [node for node in nodes(model.graph) if node not in tried and wanted(node)]:
        tried.update(pending)
        if sum(driver.apply(node) is not None for node in pending):
            prune(model.graph)
    return driver.count > 0
