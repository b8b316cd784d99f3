"""Telling a model's constants from its weights: by the record, or else by use and content."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import op_name, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import SMALL, Array
from ampc.training.importers.origins import (
    Kind,
    Origin,
    content,
    is_uniform,
    is_vector,
    leaf_of,
    shape_of,
)
from ampc.training.parameters import WEIGHT_OPERANDS, is_setting, uses

SCALAR = "a single number"

_RECORDED = {
    Kind.PARAMETER: None,
    Kind.BUFFER: "exported as a buffer",
    Kind.CONSTANT: "exported as a constant",
}
_MASKING = 1e4


def find_constants(
    candidates: Mapping[str, ir.Value], origins: Mapping[str, Origin]
) -> dict[str, str]:
    """Those of the stored fp32 values that are no weights, each with the reason."""
    # Large Constant nodes have become initializers by now, so only small ones tell the habit.
    prefers_initializers = any(
        value.is_initializer() and 1 < math.prod(shape_of(value)) <= SMALL
        for value in candidates.values()
    )
    reasons, guessed = {}, []
    for name, value in candidates.items():
        origin = origins.get(name)
        if 0 in shape_of(value):
            reasons[name] = "empty"
        elif origin and origin.kind in _RECORDED:
            if reason := _RECORDED[origin.kind]:
                reasons[name] = reason
        elif reason := _guess(value, origin, prefers_initializers):
            reasons[name] = reason
            guessed += [name] if shape_of(value) else []
    if len(reasons) == len(candidates):  # the guesses leave nothing to train, so they are wrong
        return {name: reason for name, reason in reasons.items() if name not in guessed}
    # The largest come first, since a summary shows only a few, and epsilons are many.
    return dict(sorted(reasons.items(), key=lambda item: -math.prod(shape_of(candidates[item[0]]))))


def is_named_as_layers_are(path: str) -> bool:
    return "weight" in leaf_of(path) or "bias" in leaf_of(path)


def _guess(value: ir.Value, origin: Origin | None, prefers_initializers: bool) -> str | None:
    shape, readers = shape_of(value), list(uses(value))
    # A module's state holds none of the epsilons and factors that are written in its code.
    is_state = origin is not None and origin.kind is Kind.STATE
    if not shape and not is_state:
        return SCALAR
    if is_vector(shape) and all(_sets_angles(node) for node, _ in readers):
        return "frequencies of sines and cosines"
    if any(is_setting(node, index) for node, index in readers):
        return "an op's setting"  # exporters share equal constants, whatever they are for
    layers = [node for node, index in readers if index in WEIGHT_OPERANDS.get(op_name(node), ())]
    biased = [node for node, index in readers if is_vector(shape) and _adds_to_layer(node, index)]
    if math.prod(shape) == 1 and not is_state:
        return None if any(map(_has_one_channel, layers + biased)) else SCALAR
    array = content(value)
    if layers:
        return _fixed_layer(array, layers, origin)
    if _is_mask(array) and (origin is None or array.any()):  # nobody stores a mask of all zeros
        return "a mask"
    if is_sinusoid_table(array):
        return "a table of sines and cosines"
    if biased:
        return None
    if prefers_initializers and not value.is_initializer():
        return "a Constant node, in a model whose weights are initializers"
    if all(op_name(node) in ops.RECURRENT for node, _ in readers):
        return "a recurrent layer's first state"
    if all(_is_statistic(node, index) for node, index in readers):
        return "a divisor, or a mean before one"
    return None


def _fixed_layer(array: Array, layers: list[ir.Node], origin: Origin | None) -> str | None:
    """Why the operand of layers is a designed transform rather than their weight, if it is."""
    if all(map(_normalizes_groups, layers)) and is_uniform(array):
        return "a filler in GroupNorm"
    filters = np.squeeze(array)
    if filters.ndim == 2 and any(map(_is_fourier_basis, (filters, filters.T))):
        return "a Fourier basis"
    if filters.ndim == 2 and any(map(_is_filter_bank, (filters, filters.T))):
        return "a bank of band filters"
    if origin and origin.kind is Kind.STATE and not is_named_as_layers_are(origin.paths[0]):
        is_kernel = all(op_name(node) in ("Conv", "ConvTranspose") for node in layers)
        if is_kernel and _is_symmetric(array):
            return "a symmetric filter"
    return None


def _normalizes_groups(node: ir.Node) -> bool:
    """GroupNorm is exported as InstanceNormalization between two Reshapes."""
    return (
        op_name(node) == "InstanceNormalization"
        and produced_by(node.inputs[0], "Reshape") is not None
        and [op_name(reader) for reader in node.outputs[0].consumers()] == ["Reshape"]
    )


def _is_fourier_basis(filters: Array) -> bool:
    """Under any window, neighbouring frequencies sum to ``2 cos(step)`` times the one between,
    where the step grows along the filter. Sines may follow the cosines, or alternate with them."""
    for rows in (filters[1:6], filters[2:12:2]):
        if len(rows) < 5 or rows.shape[1] < 8 or not np.isfinite(rows).all() or not rows.any():
            continue
        rows = rows.astype(np.float64) / np.abs(rows).max()
        sums, between = rows[:-2] + rows[2:], rows[1:-1]
        weight = (between**2).sum(0)
        ratio = (sums * between).sum(0) / np.maximum(weight, 1e-12)
        if np.abs(sums - ratio * between).max() < 1e-3 and weight.max() > 1e-2:
            return bool(np.ptp(ratio[weight > 1e-2]) > 1)
    return False


def _is_filter_bank(filters: Array) -> bool:
    """As mel filters are: each positive on one narrow band, and the bands in rising order."""
    if not 8 <= len(filters) < filters.shape[1] or filters[0].min() < 0 or filters.min() < 0:
        return False
    passed = filters[filters.any(1)] > 0
    starts = np.diff(passed, axis=1, prepend=False) & passed
    return (
        len(passed) >= 8
        and passed.mean() < 0.25
        and len(np.unique(filters)) > 2
        and bool((starts.sum(1) == 1).all() and (np.diff(starts.argmax(1)) >= 0).all())
    )


def _is_symmetric(kernel: Array) -> bool:
    """As blurs, edge filters and wavelets are, and nothing random or trained is."""
    sizes = np.abs(kernel)
    mirrored = np.flip(sizes, tuple(range(2, kernel.ndim)))
    return (
        math.prod(kernel.shape[2:]) > 1
        and bool(sizes.any())
        and np.allclose(sizes, mirrored, atol=0)
    )


def _adds_to_layer(node: ir.Node, index: int) -> bool:
    return op_name(node) == "Add" and produced_by(node.inputs[1 - index], *ops.LAYERS) is not None


def _has_one_channel(node: ir.Node) -> bool:
    """One number is then a whole weight or bias, rather than a constant for all channels."""
    dims = dims_of(node.outputs[0]) or ()
    return op_name(node) not in ("Add", "Gemm") or len(dims) < 2 or 1 in (dims[1], dims[-1])


def _sets_angles(node: ir.Node, depth: int = 2) -> bool:
    """Whether a node multiplies frequencies, as rotary and time embeddings do."""
    readers = [reader for reader, _ in uses(node.outputs[0])]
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
    op, readers = op_name(node), [op_name(reader) for reader, _ in uses(node.outputs[0])]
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


def is_sinusoid_table(array: Array) -> bool:
    """Whether the rows are sines and cosines of position 0, position 1 and so on."""
    rows = np.squeeze(array)
    if rows.ndim != 2 or not np.isin(rows[0], (0, 1)).all() or np.abs(rows).max() > 1:
        return False
    return bool(np.isclose(rows[1, 0], (math.sin(1), math.cos(1)), atol=5e-4).any())
