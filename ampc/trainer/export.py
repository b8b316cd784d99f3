"""The trained model: the one that a step was compiled from, ready for inference."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from ampc.graph.edit import prune
from ampc.graph.io.load import SOURCES, ModelSource
from ampc.graph.tensors import Array
from ampc.step.step import Step
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.trainer.step_graphs import switch_to_inference


def restore_frozen_weights(step: Step, source: ModelSource | None = None) -> None:
    """Find the exact values of frozen weights that the step holds only in 16 bits."""
    if source is not None:
        step.restore(source)
    if step.manifest.source:
        beside_step = [Path(file).parent for file in step.model.meta.get(SOURCES, ())[:1]]
        for folder in (*beside_step, Path()):
            found = folder / Path(step.manifest.source).name
            if found.is_file() and step.inexact_weights():
                with contextlib.suppress(AmpcError):  # another file of that name is no fault
                    step.restore(found)


def check_exportable(step: Step, source: ModelSource | None = None) -> None:
    """Fail now if export would fail after training."""
    restore_frozen_weights(step, source)
    step.forward_model()


def trained_model(
    step: Step, state: Mapping[str, Array], source: ModelSource | None = None
) -> ir.Model:
    restore_frozen_weights(step, source)
    model = step.forward_model(state)
    if inexact := step.inexact_weights():
        warnings.warn(
            f"the frozen weights {listing(inexact, 3)} are exported as rounded to "
            f"{step.manifest.dtype}; for their exact values, name the model that the step was "
            f"compiled from ({step.manifest.source or 'given in memory'}) with --source or source=",
            AmpcWarning,
            stacklevel=4,
        )
    switch_to_inference(model)
    prune(model.graph)
    return model
