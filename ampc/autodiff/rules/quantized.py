"""Quantized weights, which are fixed, and rounding, which a gradient passes straight through."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ampc.autodiff.shapes import identity_matrix, positions, reshape_like, sum_over, unsqueeze
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.quantization import quantizer_of
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError

_RUNTIME = "com.microsoft"


@gradient_rule("DequantizeLinear", domain=_RUNTIME)
@gradient_rule("DequantizeLinear")
def straight_through(op: Forward, dy: Tensor) -> Gradients:
    """The gradient of what was quantized: as if nothing were rounded, but zero where it clipped."""
    node = quantizer_of(op.node)
    if node is None:
        raise AmpcError("a quantization scale has no gradient")
    quantize = Forward(node, op.b).in_fp32("quantization scales stay exact")
    if node.op_type == "DynamicQuantizeLinear":  # its range is that of its operand
        scale, gradient = quantize.b.wrap(node.outputs[1]), dy
    else:
        scale = _for_each(quantize, 1)
        level = quantize.b.Round(quantize.x.cast(FLOAT) / scale)
        if quantize.optional(2) is not None:
            level = level + _for_each(quantize, 2)
        least, greatest = _levels(quantize.y.dtype)
        gradient = op.b.Where((level >= least) & (level <= greatest), dy, 0)
    if not _are_equal(op.inputs[1].value, (node.outputs[1:] or node.inputs[1:])[0]):
        gradient = gradient * (_for_each(op, 1) / scale).cast(dy.dtype)
    return gradient.cast(quantize.x.dtype)


def _are_equal(left: ir.Value, right: ir.Value | None) -> bool:
    if left is right or right is None or left.const_value is None or right.const_value is None:
        return left is right
    return np.array_equal(left.const_value.numpy(), right.const_value.numpy())


def _levels(dtype: ir.DataType) -> tuple[float, float]:
    describe = ml_dtypes.iinfo if dtype.is_integer() else ml_dtypes.finfo
    limits = describe(dtype.numpy())
    return float(limits.min), float(limits.max)


def _for_each(op: Forward, index: int) -> Tensor:
    """The scale or the zero point, in fp32, shaped to broadcast over the quantized tensor."""
    b, x, given = op.b, op.x, op.optional(index)
    assert given is not None
    stored = given.value.const_value
    setting = given.cast(FLOAT) if stored is None else b.constant(stored.numpy(), FLOAT)
    if block := op.attribute("block_size", 0):
        axis = op.attribute("axis", 1)
        places = b.Range(0, b.Squeeze(b.size(x, axis), [0]), 1)
        return b.Gather(setting, places / block, axis=axis)
    if setting.shape in ((), (1,)):
        return setting
    return unsqueeze(setting, range(1, x.rank - op.attribute("axis", 1) % x.rank))


@gradient_rule("MatMulNBits", domain=_RUNTIME)
def quantized_matmul(op: Forward, dy: Tensor) -> Gradients:
    if op.needs(2) or op.needs(3):
        raise AmpcError("a quantization scale has no gradient")
    rows, dx = op.b.Flatten(dy, axis=-1), None
    if op.needs(0):
        product = _by_unpacked(op, rows) if _can_unpack(op) else _by_identity(op, rows)
        dx = reshape_like(product, op.x)
    return [dx, None, None, None, None, sum_over(rows, [0], keep=False)] if op.needs(5) else dx


def _can_unpack(op: Forward) -> bool:
    is_plain = op.optional(4) is None and not op.attribute("weight_prepacked")
    return is_plain and op.attribute("bits", 4) in (4, 8)


def _scales_after(op: Forward, rows: Tensor) -> Tensor:
    """The scales as a vector, joined to none of ``rows``.

    What is computed from them must wait for ``rows``. Otherwise the runtime could unpack every
    weight when it loads the step, or before the backward pass, and hold them all in floats.
    """
    b = op.b
    nothing = b.Reshape(b.Slice(rows, [0], [0]), [0], allowzero=1)
    return b.Concat(b.Reshape(op.inputs[2], [-1]), nothing, axis=0)


def _by_unpacked(op: Forward, rows: Tensor) -> Tensor:
    b, packed, zero = op.b, op.inputs[1], op.optional(3)
    inner, outer, block = (op.attribute(name) for name in ("K", "N", "block_size"))
    blocks, bits = -(-inner // block), op.attribute("bits", 4)
    scales = b.Reshape(_scales_after(op, rows), [outer, blocks, 1])
    every_row, layout = positions(b, outer), {"bits": bits, "block_size": block}
    (weight,) = b.microsoft(
        "GatherBlockQuantized", 1, packed, every_row, scales, quantize_axis=2, **layout
    )
    if zero is not None:  # this op packs them in another way, and takes the middle without them
        weight = weight + scales * (2 ** (bits - 1) - _zero_points(zero, scales, bits))
    product = b.Gemm(rows, b.Reshape(weight, [outer, blocks * block]))
    return product if inner == blocks * block else b.Slice(product, [0], [inner], [1])


def _zero_points(zero: Tensor, scales: Tensor, bits: int) -> Tensor:
    """As floats, shaped like ``scales``. Two of four bits share a byte, the first one low."""
    b, (outer, blocks, _) = zero.builder, scales.shape
    points = b.Reshape(zero.cast(scales.dtype), [outer, -1, 1])
    if zero.dtype != ir.DataType.UINT8 or bits == 8:
        return points
    high = b.Floor(points / 16)
    pairs = b.Reshape(b.Concat(points - high * 16, high, axis=2), [outer, -1, 1])
    return b.Slice(pairs, [0], [blocks], [1])


def _by_identity(op: Forward, rows: Tensor) -> Tensor:
    """Any other packing: the op itself gives its weight, as the product with an identity matrix."""
    b, (_, packed, scales, *_) = op.b, op.inputs
    identity = identity_matrix(b, op.attribute("K"), rows.dtype)
    packing = (packed, reshape_like(_scales_after(op, rows), scales), *op.node.inputs[3:5])
    attributes = {key: item for key, item in op.node.attributes.items() if key != "accuracy_level"}
    (weight,) = b.microsoft("MatMulNBits", 1, identity, *packing, **attributes)
    return b.Gemm(rows, weight, transB=1)
