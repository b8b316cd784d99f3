"""Telling a model's weights from its constants, by how each is used and what it holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ampc.autodiff.table import NO_GRADIENT
from ampc.graph import ops
from ampc.graph.query import ancestors, element_type, op_name, produced_by, subgraphs
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, FLOATS, SMALL, Array
from ampc.support.errors import AmpcError, listing
from ampc.support.patterns import select
from ampc.training.importers.tied_weights import is_uniform

_WEIGHT_OPERANDS = {
    **dict.fromkeys(ops.LAYERS, (0, 1, 2)),
    **dict.fromkeys(ops.RECURRENT, (1, 2, 3, 7)),
    **dict.fromkeys(ops.AFFINE_NORMS, (1, 2)),
    "PRelu": (1,),
}
_FIRST_SETTING = {
    **dict.fromkeys(
        ("Clip", "Dropout", "Pad", "Resize", "Upsample", "CastLike", "RotaryEmbedding",
         "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "QuantizeLinear",
         "DequantizeLinear"), 1),
    "BatchNormalization": 3,
}  # fmt: skip
"""By op, the operand from which on all are settings or statistics."""
_VIEWS = ops.REARRANGES | {"Cast"}
_MASKING = 1e4


def influences(loss: ir.Value) -> set[ir.Value]:
    """The float values that a gradient can reach from ``loss``."""
    found: set[ir.Value] = set()
    pending: list[ir.Value | None] = [loss]
    while pending:
        value = pending.pop()
        if value is None or value in found or element_type(value) not in (None, *FLOATS):
            continue
        found.add(value)
        if (node := value.producer()) is not None and op_name(node) not in NO_GRADIENT:
            pending += node.inputs[: _FIRST_SETTING.get(op_name(node))]
            pending += (output for graph in subgraphs(node) for output in graph.outputs)
    return found


def default_parameters(candidates: Mapping[str, ir.Value]) -> list[str]:
    """Those of the stored fp32 values that look like weights."""
    # Large Constant nodes have become initializers by now, so only small ones tell the habit.
    prefers_initializers = any(
        value.is_initializer() and 1 < _size(value) <= SMALL for value in candidates.values()
    )
    chosen = [name for name, v in candidates.items() if _is_weight(v, prefers_initializers)]
    return chosen or [name for name, value in candidates.items() if dims_of(value)]


def cut_off(stored: Mapping[str, ir.Value], loss: ir.Value, reached: set[ir.Value]) -> list[str]:
    """The layers' weights that change the loss, but only through ops that have no slope."""
    upstream = ancestors([loss], stop=lambda value: bool(produced_by(value, "Shape", "Size")))
    return [
        name
        for name, value in stored.items()
        if value not in reached
        and value.dtype == FLOAT
        and any(op_name(node) in ops.LAYERS and node in upstream for node, _ in _uses(value))
    ]


def choose(
    default: Sequence[str],
    candidates: Collection[str],
    train: Sequence[str],
    frozen: Collection[str],
) -> list[str]:
    """What is trained. A ``train`` glob reaches past the defaults only if it matches none of them,
    so that ``encoder.*`` leaves the encoder's epsilons alone and ``temperature`` works."""
    chosen = set() if train else set(default)
    for pattern in train:
        matched = select([pattern], candidates, "the train", "weight that the loss depends on")
        chosen |= matched.intersection(default) or matched
    chosen -= set(frozen)
    if not chosen and frozen:
        raise AmpcError("there is nothing to train: every parameter is frozen")
    if not chosen:
        hint = f"; name any of {listing(candidates)} with --train" if candidates else ""
        raise AmpcError(
            "there is nothing to train: the loss depends on no float32 weight that the model "
            f"stores{hint or '; if its weights are inputs, give their values with --weights'}"
        )
    return [name for name in candidates if name in chosen]


def is_layer_weight(value: ir.Value) -> bool:
    """Whether ``value`` is read, after a layer's input, as its weight, bias or statistics."""
    return value.dtype == FLOAT and any(
        index > 0
        and (index in _WEIGHT_OPERANDS.get(op_name(node), ()) or "Normalization" in node.op_type)
        for node, index in _uses(value)
    )


def _size(value: ir.Value) -> int:
    return value.const_value.size if value.const_value is not None else 0


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with ``value``, or with a view of it, and as which operand."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if op_name(node) in _VIEWS and index == 0:
                pending.append(node.outputs[0])
            elif op_name(node) not in ("Shape", "Size"):
                yield node, index


def _is_weight(value: ir.Value, prefers_initializers: bool) -> bool:
    tensor, uses = value.const_value, list(_uses(value))
    assert tensor is not None
    shape = tensor.shape.numpy()
    is_vector = sum(size > 1 for size in shape) <= 1
    if not shape or tensor.size == 0 or (is_vector and all(_sets_angles(n) for n, _ in uses)):
        return False
    if any(index >= _FIRST_SETTING.get(op_name(node), math.inf) for node, index in uses):
        return False  # exporters share equal constants, whatever they are for
    layers = [node for node, index in uses if index in _WEIGHT_OPERANDS.get(op_name(node), ())]
    biased = [node for node, index in uses if is_vector and _adds_to_layer(node, index)]
    if tensor.size == 1:
        return any(_has_one_channel(node) for node in layers + biased)
    if layers:
        return True
    array = tensor.numpy()
    if _is_mask(array) or _is_sinusoid_table(array):
        return False
    if biased:
        return True
    if prefers_initializers and not value.is_initializer():
        return False
    return not all(
        _is_statistic(node, index) or op_name(node) in ops.RECURRENT for node, index in uses
    )


def _adds_to_layer(node: ir.Node, index: int) -> bool:
    return op_name(node) == "Add" and produced_by(node.inputs[1 - index], *ops.LAYERS) is not None


def _has_one_channel(node: ir.Node) -> bool:
    """One number is then a whole weight or bias, rather than a constant for all channels."""
    dims = dims_of(node.outputs[0]) or ()
    return op_name(node) not in ("Add", "Gemm") or len(dims) < 2 or 1 in (dims[1], dims[-1])


def _sets_angles(node: ir.Node, depth: int = 2) -> bool:
    """Whether a node multiplies frequencies, as rotary and time embeddings do."""
    readers = [reader for reader, _ in _uses(node.outputs[0])]
    return (
        op_name(node) in ("Mul", "MatMul", "Einsum", "Concat")
        and bool(readers)
        and all(
            op_name(reader) in ("Sin", "Cos") or (depth > 0 and _sets_angles(reader, depth - 1))
            for reader in readers
        )
    )


def _is_statistic(node: ir.Node, index: int) -> bool:
    """Whether an operand is the mean or the spread in ``(x - mean) / sqrt(variance + epsilon)``."""
    op, readers = op_name(node), [op_name(reader) for reader, _ in _uses(node.outputs[0])]
    if op == "Sub":
        return index == 1 and readers == ["Div"]
    return op == "Sqrt" or (op, index) == ("Div", 1) or (op, readers) == ("Add", ["Sqrt"])


def _is_mask(array: Array) -> bool:
    low, high = float(array.min()), float(array.max())
    if low <= -_MASKING or math.isinf(high):
        return True
    if is_uniform(array):  # a new weight may be too, but not as a square of attention scores
        return array.ndim > 2 and array.shape[-1] == array.shape[-2] > 1
    return array.size > 2 and 0 in (low, high) and bool(np.isin(array, (low, high)).all())


def _is_sinusoid_table(array: Array) -> bool:
    """Whether the rows are sines and cosines of position 0, position 1 and so on."""
    rows = np.squeeze(array)
    if rows.ndim != 2 or not np.isin(rows[0], (0, 1)).all() or np.abs(rows).max() > 1:
        return False
    return bool(np.isclose(rows[1, 0], (math.sin(1), math.cos(1)), atol=5e-4).any())
