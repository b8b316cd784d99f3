"""A few labelled batches on which to try a step: from the user's data, or made up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds, conform, read_batches, required_inputs
from ampc.data.remembered import MOST_BATCHES, Remembered
from ampc.data.synthetic.probe import synthetic_batches
from ampc.graph import ops
from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import name_of, op_name, results, values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size, evaluate
from ampc.graph.tensors import Array
from ampc.runtime.devices import Device
from ampc.runtime.runner import Runner
from ampc.runtime.session import RunError
from ampc.step.manifest import Objective
from ampc.support.errors import AmpcError

_MOST_ATTEMPTS = 4
_UNKNOWN_SIZE = 32


class StepBatches:
    """For a model that has its loss. What it makes is the same each time."""

    def __init__(self, step: ir.Model, loss: str, objective: Objective | None, device: Device):
        self._model = _cut(step, loss)
        self._device = device
        self._inputs = list(self._model.graph.inputs)
        fed = {value.name: value for value in self._inputs}
        self._objective = objective
        self._labels = fed.get(objective.labels) if objective else None
        if self._labels and objective:
            self._predicting = _cut(step, objective.prediction)
            if any(value.name == objective.labels for value in self._predicting.graph.inputs):
                self._labels = None  # the model reads them itself, so they are like any input

    def given(self, data: Any) -> tuple[list[Feeds], bool]:
        """The first batches of ``data``, and whether their labels were made up.

        There are none if it lacks anything else, or has been read and cannot be read again.
        """
        data = data.first if isinstance(data, Remembered) else data
        if data is None or isinstance(data, Iterator):
            return [], False
        try:
            return _first(read_batches(data, self._inputs)), False
        except AmpcError:  # calibration has refused all that is wrong with the model's own inputs
            if self._labels is None:
                return [], False
        return _first(read_batches(data, list(self._predicting.graph.inputs))), True

    def made_up(self) -> Iterator[list[Feeds]]:
        """Attempts at valid inputs, without their labels, best first."""
        model = self._predicting if self._labels else self._model
        return itertools.islice(synthetic_batches(model), _MOST_ATTEMPTS)

    def labelled(self, batch: Feeds) -> Feeds:
        """With random labels, if it lacks them."""
        labels, objective = self._labels, self._objective
        if labels is None or objective is None or labels.name in batch:
            return batch
        assert labels.dtype is not None
        shape, random = self._label_shape(labels, objective, batch), np.random.default_rng(0)
        made: Array
        if labels.dtype.is_integer():
            made = random.integers(0, objective.classes or 2, shape)
        else:
            made = random.random(shape)
        try:
            return conform(batch | {name_of(labels): made}, self._inputs)
        except AmpcError as error:
            raise RunError(str(error)) from None

    def _label_shape(self, labels: ir.Value, objective: Objective, batch: Feeds) -> list[int]:
        dims, symbols = dims_of(labels), self._symbols(batch)
        sizes = [evaluate(dim, symbols) for dim in dims or ()]
        if dims is not None and None not in sizes:
            return [size or 0 for size in sizes]
        outputs = Runner(self._predicting, self._device).run(batch)
        shape = list(outputs[objective.prediction].shape)
        if labels.dtype is not None and labels.dtype.is_integer():
            del shape[objective.class_axis]
        return shape

    def _symbols(self, batch: Feeds) -> dict[str, int]:
        return {
            str(dim): size
            for value in self._inputs
            for dim, size in zip(dims_of(value) or (), _shape(batch, value), strict=False)
            if type(dim) is Size
        }

    def activations(self, batch: Feeds) -> int:
        """Roughly how many numbers the forward pass leaves for the backward pass."""
        symbols = self._symbols(batch)
        from_data = set(required_inputs(self._inputs))
        total = 0
        for node in self._model.graph:
            if not from_data.isdisjoint(node.inputs):
                from_data.update(node.outputs)
                for value in results(node) if op_name(node) not in ops.VIEWS else ():
                    sizes = (evaluate(dim, symbols) for dim in dims_of(value) or ())
                    total += math.prod(_UNKNOWN_SIZE if size is None else size for size in sizes)
        return total

    def within(self, batch: Feeds, activations: int, fewest: int) -> Feeds:
        """Evenly spaced rows that take no more than this, as far as the batch can be divided."""
        lengths = {
            name_of(value): _shape(batch, value)[0]
            for value in self._inputs
            if _shape(batch, value) and not isinstance((dims_of(value) or (None,))[0], int)
        }
        if len(set(lengths.values())) != 1:
            return batch
        (rows,) = set(lengths.values())
        kept = max(rows * activations // max(self.activations(batch), 1), fewest)
        if kept >= rows:
            return batch
        chosen = np.linspace(0, rows - 1, kept).round().astype(np.int64)
        return batch | {name: batch[name][chosen] for name in lengths}


def _cut(step: ir.Model, output: str) -> ir.Model:
    model = copy_model(step)
    keep_outputs(model.graph, [values_by_name(model.graph)[output]])
    return model


def _shape(batch: Feeds, value: ir.Value) -> tuple[int, ...]:
    return getattr(batch.get(name_of(value)), "shape", ())


def _first(batches: Iterable[Feeds]) -> list[Feeds]:
    return list(itertools.islice(batches, MOST_BATCHES))
