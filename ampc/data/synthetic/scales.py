"""The scale on which a model expects an input, where its stored numbers say so."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, name_of, nodes, op_name, operand, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS, Array, finite_peak, is_constant, small_constant

_FULL_SCALES = (127.5, 128, 255, 256, 32767, 32768)  # of pixels and of int16 audio
_SCALER = "ai.onnx.ml.Scaler"
_ENOUGH_BIASES = 8
_NEAR_ITS_BIAS = 16
_FAR_ABOVE_ITS_BIAS = 128


class Scale(NamedTuple):
    mean: Array
    deviation: Array

    def applied_to(self, standard: Array) -> Array:
        try:
            mean, deviation = (np.broadcast_to(part, standard.shape) for part in self)
        except ValueError:
            mean, deviation = self.pooled()
        return np.asarray(mean + deviation * standard)

    def pooled(self) -> Scale:
        return Scale(np.asarray(self.mean.mean()), np.asarray(np.abs(self.deviation).mean()))


def stated_scale(source: ir.Value) -> Scale | None:
    """Undoes a stored norm, a shift and then a scaling, or a division by a full scale like 255."""
    scale, value = Scale(np.zeros(()), np.ones(())), source
    stated, is_shifted, is_moved = None, False, False
    while (node := _only_reader(value)) is not None:
        op, value = op_name(node), node.outputs[0]
        if op in ops.VIEWS | {"Transpose", "Cast"} and element_type(value) in FLOATS:
            is_moved |= op not in ("Identity", "Cast")
            continue
        if (step := inverse_of(node)) is None:
            break
        step = step.pooled() if is_moved else step
        scale = Scale(scale.mean + scale.deviation * step.mean, scale.deviation * step.deviation)
        if op in ("BatchNormalization", _SCALER):
            return scale
        if op in ("Add", "Sub"):
            is_shifted = True
        elif is_shifted or _is_full_scale(step.deviation):
            stated = scale
    return stated


def was_trained_on(
    model: ir.Model, peaks: Mapping[str, float], rather_than: Mapping[str, float]
) -> bool:
    """Whether the biases suit the run that gave ``peaks``, and vanish in the louder one.

    Training, or a folded norm, leaves a layer's bias on the scale of that layer's results.
    """
    biases = {name: bias for name, bias in _biases(model) if bias and name in peaks}
    if len(biases) < _ENOUGH_BIASES:
        return False
    usual, loud = (
        statistics.median(run.get(name, math.inf) / bias for name, bias in biases.items())
        for run in (peaks, rather_than)
    )
    return usual < _NEAR_ITS_BIAS and loud > _FAR_ABOVE_ITS_BIAS


def _biases(model: ir.Model) -> Iterator[tuple[str, float]]:
    """Each layer's result, and the size that its stored bias or norm gives it."""
    for node in nodes(model.graph):
        op, inputs = op_name(node), operands(node)
        if op == "BatchNormalization":
            stored = inputs[1:3]
        elif op == "Add" and any(_is_layer(value.producer()) for value in inputs):
            stored = inputs
        else:
            stored = inputs[2:3] if op in ops.LAYERS else []
        if sizes := [finite_peak(v) for v in stored if is_constant(v) and v.dtype in FLOATS]:
            yield name_of(node.outputs[0]), sum(sizes)


def _is_layer(node: ir.Node | None) -> bool:
    return node is not None and op_name(node) in ops.LAYERS


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = [node for node in value.consumers() if node.op_type not in ops.SHAPE_READERS]
    if len(readers) != 1 or not readers[0].outputs:
        return None
    node = readers[0]
    return node if node.inputs[0] is value or op_name(node) in ("Add", "Mul") else None


def _is_full_scale(deviation: Array) -> bool:
    return deviation.size == 1 and any(
        math.isclose(deviation.item(), full, rel_tol=1e-4) for full in _FULL_SCALES
    )


def inverse_of(node: ir.Node) -> Scale | None:
    """The scale of the node's operand, if its result is standard."""
    with np.errstate(all="ignore"):
        found = _inverse(node)
    is_usable = found and all(part.size and np.isfinite(part).all() for part in found)
    return found if is_usable else None


def _inverse(node: ir.Node) -> Scale | None:
    op = op_name(node)
    if op == _SCALER:
        offset, factor = attribute(node, "offset", [0]), attribute(node, "scale", [1])
        return Scale(np.array(offset, float), 1 / np.array(factor, float))
    if op == "BatchNormalization":
        mean, variance = (small_constant(operand(node, index)) for index in (3, 4))
        if mean is None or variance is None:
            return None
        shape = (-1, *[1] * (len(dims_of(node.inputs[0]) or ()) - 2))
        deviation = np.sqrt(variance.astype(float) + attribute(node, "epsilon", 1e-5))
        return Scale(mean.astype(float).reshape(shape), deviation.reshape(shape))
    if op not in ("Add", "Sub", "Mul", "Div"):
        return None
    stored = [array for array in map(small_constant, node.inputs) if array is not None]
    if len(stored) != 1 or (op in ("Sub", "Div") and is_constant(operands(node)[0])):
        return None
    number = stored[0].astype(float)
    if op in ("Add", "Sub"):
        return Scale(number if op == "Sub" else -number, np.ones(()))
    return Scale(np.zeros(()), number if op == "Div" else 1 / number)
