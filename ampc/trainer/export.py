"""The trained model: the one that a step was compiled from, ready for inference."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from ampc.graph.edit import prune
from ampc.graph.io.load import SOURCES, ModelSource
from ampc.graph.normalize import normalize
from ampc.graph.tensors import Array, dtype_name
from ampc.graph.widening import KEY, narrow, take_record
from ampc.precision import record
from ampc.step.step import Step
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.trainer.step_graphs import switch_to_inference
from ampc.training.adapters.merging import merge_adapters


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
    """In fp32. It is ready to be written after ``settle_types``."""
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
    if step.manifest.lora is not None:
        normalize(model)
        merge_adapters(model, step.manifest.lora)
    return model


def settle_types(model: ir.Model, dtype: str | None) -> bool:
    """Give a model that came in 16 bits those types again, unless ``dtype`` asks for another.

    Returns whether it did. The model is fp32 otherwise.
    """
    if KEY not in model.metadata_props:
        return False
    normalize(model)
    types = take_record(model)
    if dtype is None or set(map(dtype_name, types.values())) == {dtype}:
        narrow(model, types)
        return True
    model.metadata_props.pop(record.KEY, None)  # it tells of the types that are gone
    return False
