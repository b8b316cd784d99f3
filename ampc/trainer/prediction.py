"""Running the model that is being trained, and a user's own measure of what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import hand_over_name, keep_outputs
from ampc.graph.query import name_of, values_by_name
from ampc.graph.tensors import FLOAT, LOW, Array
from ampc.step import forward
from ampc.step.step import Step
from ampc.support.errors import AmpcError, one_line
from ampc.trainer.fp32_evaluation import fp32_model
from ampc.trainer.step_graphs import at_inference, switch_to_inference

Arrays = Mapping[str, Array]
Metric = Callable[[Arrays, Arrays], Any]
"""Given the model's outputs and the data, returns a number, or a dict of numbers by name."""


def output_names(step: Step) -> list[str]:
    """Those of the model that was compiled, less a cache that the step does without."""
    if forward.METADATA_KEY not in step.model.metadata_props:
        raise AmpcError("the step holds no forward model to predict with")
    model = forward.unpack(step.model.metadata_props[forward.METADATA_KEY])
    cache = {*step.manifest.empty_cache.values()}
    return [name_of(value) for value in model.graph.outputs if value.name not in cache]


def computes(step: Step, names: Sequence[str]) -> bool:
    """Whether the step has all of these. It drops the outputs that its loss does not read."""
    held = {*map(name_of, step.model.graph.outputs), *step.manifest.inner_tensors()}
    return held.issuperset(names)


def prediction(step: Step, names: Sequence[str]) -> ir.Model:
    """In the step's precision, with results in fp32."""
    model = at_inference(step)
    named, b, outputs = values_by_name(model.graph), Builder(model, prefix="ampc/prediction"), []
    for value in (named[name] for name in names):
        outputs.append(b.wrap(value).cast(FLOAT).value if value.dtype in LOW else value)
        if outputs[-1] is not value:
            hand_over_name(model, value, outputs[-1], "/low")
    keep_outputs(model.graph, outputs)
    return model


def fp32_prediction(step: Step, state: Arrays, names: Sequence[str]) -> ir.Model:
    model = fp32_model(step, state, names)
    switch_to_inference(model)
    named = values_by_name(model.graph)
    keep_outputs(model.graph, (named[name] for name in names))
    return model


def joined(batches: Sequence[Arrays]) -> dict[str, Array]:
    """Each name's arrays, one after the other. Scalars become a vector."""
    try:
        return {n: np.concatenate([np.atleast_1d(b[n]) for b in batches]) for n in batches[0]}
    except (ValueError, KeyError) as error:
        raise AmpcError(
            f"a metric is given all batches as one, so they must be padded alike: {one_line(error)}"
        ) from None


def measured(metric: Metric, outputs: Arrays, data: Arrays) -> dict[str, float]:
    name = getattr(metric, "__name__", "")
    name = name if name.isidentifier() else "metric"
    try:
        result = metric(outputs, data)
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise AmpcError(f"the metric {name!r} failed: {cause}") from error
    figures = result if isinstance(result, Mapping) else {name: result}
    for figure in figures.values():
        if np.size(figure) != 1 or np.asarray(figure).dtype.kind not in "fiub":
            raise AmpcError(
                f"the metric {name!r} must return a number or a dict of numbers, "
                f"not {type(figure).__name__}"
            )
    return {str(key): float(np.asarray(figure).item()) for key, figure in figures.items()}
