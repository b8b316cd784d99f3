"""Checks on a batch's labels.

A GPU reads past the last class without a word and counts negative labels from the end, and labels
of the wrong shape are broadcast, so all of this is checked before a step runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds
from ampc.graph import ops
from ampc.graph.builder import Builder
from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import ancestors, name_of, op_name, produced_by, reads, values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size, evaluate
from ampc.graph.tensors import Array
from ampc.runtime.devices import emulating
from ampc.runtime.executor import Executor
from ampc.step.manifest import CAUSAL_LM, Objective
from ampc.step.step import Step
from ampc.support.errors import AmpcError

Shape = tuple[int, ...]
Measure = Callable[[str, Feeds], Shape | None]
"""Runs the model on a batch, and gives a tensor's shape, if the batch is enough for that."""

_SIZED_BY_VALUES = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "If"})
_BATCHES_COMPARED = 4
_FEWEST_TOKENS = 3
"""With fewer distinct ones, labels may equal a mask or the token types by chance."""


class Labels:
    """Gives each loss's labels as it reads them, which a graph may first shift or flatten."""

    def __init__(
        self, model: ir.Model, objectives: Sequence[Objective | None], state: Mapping[str, Any]
    ) -> None:
        named = values_by_name(model.graph)
        self._objectives = [o for o in objectives if o is not None and o.labels in named]
        self._model, self._state = model, state
        self._derived = [o.labels for o in self._objectives if named[o.labels].producer()]
        self._executor: Executor | None = None
        predictions = [named[o.prediction] for o in self._objectives if o.prediction in named]
        upstream = ancestors(predictions, stop=lambda v: bool(produced_by(v, *ops.SHAPE_READERS)))
        self._model_reads = {name_of(value) for node in upstream for value in reads(node)}

    def of(self, batch: Feeds) -> list[tuple[Objective, Array]]:
        known = batch | self._derive(batch) if self._derived else batch
        return [(o, known[o.labels]) for o in self._objectives if o.labels in known]

    def shift_mistake(self, batch: Feeds) -> str | None:
        inputs = {name: item for name, item in batch.items() if name in self._model_reads}
        found = (_shift_mistake(labels, objective, inputs) for objective, labels in self.of(batch))
        return next(filter(None, found), None)

    def _derive(self, batch: Feeds) -> Feeds:
        if self._executor is None:
            model = copy_model(self._model)
            named = values_by_name(model.graph)
            keep_outputs(model.graph, (named[name] for name in self._derived))
            self._executor = Executor(model, emulating(), "computing the labels")
        read = self._executor.input_names & self._state.keys()  # for their shapes alone
        return self._executor.run(batch | {name: self._state[name].numpy() for name in read})


class LabelChecks:
    """Refuses labels that the step's loss would misread, and warns of a missing shift."""

    def __init__(self, step: Step, warn: Callable[[str], None]) -> None:
        manifest = step.manifest
        self._labels = Labels(step.model, [manifest.objective, *manifest.terms], step.state)
        self._named, self._inputs = values_by_name(step.model.graph), step.data_inputs
        self._warn, self._to_compare = warn, _BATCHES_COMPARED
        self._measured: dict[object, Shape | None] = {}

    def check(self, batch: Feeds, measure: Measure) -> None:
        for objective, labels in self._labels.of(batch):
            classes = objective.classes
            if objective.prediction in self._named:
                shape = self._proved(objective, batch) or self._measure(objective, batch, measure)
                classes = classes if shape is None else _check_shape(labels, objective, shape)
            check_labels(labels, objective, classes)
        if self._to_compare > 0 and (mistake := self._labels.shift_mistake(batch)):
            self._to_compare = 0
            self._warn(mistake)
        self._to_compare -= 1

    def _proved(self, objective: Objective, batch: Feeds) -> Shape | None:
        """The prediction's shape, if it follows from those of the other inputs."""
        symbols = {
            str(dim): size
            for value in self._inputs
            if (name := name_of(value)) in batch and name != objective.labels
            for dim, size in zip(dims_of(value) or (), batch[name].shape, strict=False)
            if type(dim) is Size
        }
        dims = dims_of(self._named[objective.prediction])
        sizes = [evaluate(dim, symbols) for dim in dims or ()]
        return None if None in sizes else tuple(size or 0 for size in sizes)

    def _measure(self, objective: Objective, batch: Feeds, measure: Measure) -> Shape | None:
        """By a forward pass: once for each set of shapes, unless the inputs' values decide."""
        prediction = self._named[objective.prediction]
        if dims_of(prediction) == ():
            return ()
        key = (objective.prediction, *((name, item.shape) for name, item in batch.items()))
        if key in self._measured:
            return self._measured[key]
        shape = measure(objective.prediction, batch)
        if _SIZED_BY_VALUES.isdisjoint(map(op_name, ancestors([prediction]))):
            self._measured[key] = shape
        return shape


def shape_graph(step: Step, name: str) -> ir.Model:
    """The part of a step that gives one tensor's shape."""
    model = step.cut([name])
    keep_outputs(model.graph, [Builder(model).Shape(model.graph.outputs[0]).value])
    return model


def _check_shape(labels: Array, objective: Objective, predicted: Shape) -> int | None:
    """Returns the number of classes, if the labels name classes."""
    wanted, classes = list(predicted), None
    if objective.has_classes and labels.dtype.kind in "iu":
        classes = wanted.pop(objective.class_axis)
    if list(labels.shape) != wanted:
        raise AmpcError(
            f"{objective.labels!r} has shape {list(labels.shape)}, but must have {wanted}, "
            f"since {objective.prediction!r} has shape {list(predicted)} for this batch"
        )
    return classes


def check_labels(labels: Array, objective: Objective, classes: int | None = None) -> None:
    """Their range. ``classes`` is this batch's number, where the model's is not fixed."""
    name, classes = objective.labels, classes or objective.classes
    if objective.kind == "bce_with_logits" and (wrong := labels[(labels < 0) | (labels > 1)]).size:
        raise AmpcError(f"{name!r} holds {wrong[0]:g}, but bce_with_logits needs 0 to 1")
    if not objective.has_classes or labels.dtype.kind not in "iu":
        return
    if objective.kind == CAUSAL_LM and labels.ndim > 1:
        labels = labels[..., 1:]  # nothing predicts the first token
    outside = labels[(labels < 0) | (labels >= classes)] if classes else labels[labels < 0]
    if (wrong := outside[outside != objective.ignore_index]).size:
        ignore_index = objective.ignore_index
        ignored = "" if ignore_index is None else f", or {ignore_index} to ignore"
        allowed = "labels start at 0"
        if classes:
            allowed = f"the model has {classes} classes: labels run from 0 to {classes - 1}"
        raise AmpcError(f"{name!r} holds {wrong[0]}, but {allowed}{ignored}")


def _shift_mistake(labels: Array, objective: Objective, inputs: Feeds) -> str | None:
    """In words, that a language model would learn to copy its input, or to skip a token."""
    if not objective.has_classes or labels.dtype.kind not in "iu":
        return None
    for name, tokens in inputs.items():
        if tokens.dtype.kind not in "iu" or tokens.size != labels.size:
            continue
        if tokens.ndim < 2 and (tokens.ndim == 0 or objective.kind != CAUSAL_LM):
            continue
        given = labels.reshape(tokens.shape)
        if objective.kind != CAUSAL_LM:
            if _copies(given, tokens, objective):
                return (
                    f"the labels equal the input {name!r}, and the loss does not shift them, so "
                    "the model learns to copy each token; to predict the next one, use the loss "
                    "causal_lm:OUTPUT or shift the labels"
                )
        elif _copies(given[..., :-1], tokens[..., 1:], objective):
            return (
                f"the labels are {name!r} shifted by one, and causal_lm shifts them again; "
                "give the tokens themselves as labels, or use cross_entropy"
            )
    return None


def _copies(labels: Array, tokens: Array, objective: Objective) -> bool:
    counted = labels != objective.ignore_index
    is_equal = np.array_equal(labels[counted], tokens[counted])
    return is_equal and len(np.unique(labels[counted])) >= _FEWEST_TOKENS
