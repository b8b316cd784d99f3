"""Applying the fusions, at an opset that has their ops."""

from __future__ import annotations

import onnx_ir as ir

from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.legalize import raise_for
from ampc.rewrite.rule import FUSE, of_stage
from ampc.targets import Target


def fuse(
    model: ir.Model, target: Target, may_raise_opset: bool, journal: Journal | None = None
) -> int:
    """Returns the number of patterns replaced."""
    driver = Driver(model, of_stage(FUSE), journal)
    if may_raise_opset:
        raise_for(model, target, {m.rewrite.opset for m in driver.find()})
    return driver.sweep()
