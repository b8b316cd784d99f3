"""A step captured as a CUDA Graph, which the host then starts with one launch.

A capture fixes every address. The state alternates between two sets of buffers, so there is one for
each way in which they can stand. That also makes a run harmless to repeat, as capturing does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from ampc.data.feeds import Feeds
from ampc.graph import ops
from ampc.graph.query import describe, name_of, nodes, op_name, operands, subgraphs, values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOAT
from ampc.rewrite.pieces import limit_pieces
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import Device
from ampc.runtime.executor import Executor
from ampc.runtime.session import RunError
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.trainer import step_graphs
from ampc.trainer.frozen import FrozenWeights

_REFUSAL = "cuda_graph cannot replay this step"


def require_replayable(model: ir.Model) -> None:
    for node in nodes(model.graph):
        if ops.is_random(node):
            why = "would draw the same numbers on every step"
        elif subgraphs(node):
            why = "has the host decide what runs"
        else:
            continue
        raise AmpcError(f"{_REFUSAL}: the {describe(node)} {why}")


class Replay:
    """For batches of the shapes of ``batch``."""

    def __init__(self, step: Step, device: Device, batch: Feeds, frozen: FrozenWeights) -> None:
        self._shapes = _shapes(batch)
        model = step_graphs.fitted(step_graphs.whole_step(step), device)
        inputs = {name_of(value): value for value in model.graph.inputs if value.name in batch}
        _fix_sizes(model, {value: batch[name].shape for name, value in inputs.items()})
        # A capture would record the address of a kernel's upload, and the host reuses that memory.
        limit_pieces(model, device.target.limits, on_every_axis=True)
        if uploading := next(filter(_uploads_addresses, model.graph), None):
            raise AmpcError(f"{_REFUSAL}: the {describe(uploading)} broadcasts its batch axes")
        self._batch = {
            name: Buffer(device, value.dtype or FLOAT, batch[name].shape)
            for name, value in inputs.items()
        }
        self._loss = {step.manifest.loss: Buffer(device, FLOAT, ())}
        # What another session left in a shared pool, a replay would write over.
        own = dataclasses.replace(device, is_pooled=False, captures=True)
        try:
            self._executor = Executor(
                model, own, "replaying the step", fed=frozen.taken_from(model)
            )
        except RunError as error:
            raise AmpcError(f"{_REFUSAL}: {error}") from None
        self._captures: dict[tuple[Buffer, ...], int] = {}

    def takes(self, batch: Feeds) -> bool:
        return _shapes(batch) == self._shapes

    def run(
        self, state: Mapping[str, Buffer], batch: Feeds, outputs: Mapping[str, Buffer]
    ) -> float:
        """Fill ``outputs``, and give the loss."""
        for name, buffer in self._batch.items():
            buffer.write(batch[name])
        addresses = (*state.values(), *outputs.values())
        capture = self._captures.setdefault(addresses, len(self._captures))
        inputs = {**state, **self._batch}
        self._executor.run_bound(inputs, {**outputs, **self._loss}, capture=capture)
        (loss,) = self._loss.values()
        return loss.number()


def _shapes(batch: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in batch.items()}


def _fix_sizes(model: ir.Model, shapes: Mapping[ir.Value, tuple[int, ...]]) -> None:
    """The runtime then folds all arithmetic on sizes, which the host would otherwise do."""
    for value in values(model.graph):
        if value.producer() is not None:
            value.shape = None
    for value, shape in shapes.items():
        value.shape = ir.Shape(shape)
    infer_model(model)


def _uploads_addresses(node: ir.Node) -> bool:
    """CUDA's MatMul does, unless its batches are evenly spaced in memory."""
    if op_name(node) != "MatMul":
        return False
    left, right = ((dims_of(value) or ())[:-2] for value in operands(node))
    return left != right and any(size != 1 for size in right)
