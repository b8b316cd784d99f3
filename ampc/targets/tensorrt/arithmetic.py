"""What TensorRT's 16-bit layers compute in. None of this was measured on a GPU.

NVIDIA documents that a normalization layer adds up in fp32, and that a matrix product may add up
in its operands' type. The parser's network shows which ops it spells in other layers, and in which
types. All else is taken to be the worse case: 16 bits throughout.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, op_name
from ampc.graph.shapes.reductions import terms
from ampc.graph.tensors import BOOL, FLOAT
from ampc.targets.arithmetic import IN_FP32, Arithmetic, Holds, Kernel
from ampc.targets.formulas import activations, norms, products, sums
from ampc.targets.tensorrt.quirks import quirk

_LANES = 32  # one warp
_LONGEST_SUM = 64  # The casts around a longer one are fused, so fp32 costs nothing.
_LONGEST_PRODUCT = 8192  # where its error passes 1%
_REDUCTIONS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceLogSum"), Holds.NOTHING),
    "ReduceSumSquare": Holds.SQUARES,
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), Holds.SUM_OF_A_MEAN),
}


def _product(k: Kernel) -> Tensor:
    """Tensor cores add bf16 products in fp32 only."""
    return products.running_sums(k) if k.dtype == ir.DataType.FLOAT16 else k.exactly()


def _attention(k: Kernel) -> Tensor:
    """Of operands by head. The root of the scale multiplies both the query and the key."""
    b, (query, key, value) = k.wide, map(k.operand, range(3))
    heads, features = query.shape[1], query.shape[3]
    assert isinstance(heads, int) and isinstance(features, int)
    if key.shape[1] != heads:
        owners = b.Range(0, heads, 1) / (heads / b.size(key, 1))
        key, value = (k.low.Gather(x, owners, axis=1) for x in (key, value))

    def product(left: Tensor, right: Tensor) -> Tensor:
        left, right = b.wrap(left), b.wrap(right)
        is_half = k.dtype == ir.DataType.FLOAT16
        return k.round(products.term_by_term(k, left, right) if is_half else left @ right)

    root = math.sqrt(k.attribute("scale") or features**-0.5)
    scores = product(query * root, b.Transpose(key * root, perm=[0, 1, 3, 2]))
    if (mask := k.optional(3)) is not None:
        scores = b.Where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    if k.attribute("is_causal"):
        seen = b.Trilu(b.Expand(1.0, b.Shape(scores, start=2)), upper=0)
        scores = b.Where(seen > 0.0, scores, -math.inf)
    return product(k.round(b.Softmax(scores, axis=-1)), value)


_FIXED = {
    **dict.fromkeys(ops.RECURRENT, Arithmetic(holds=Holds.EVERY_STEP)),
    "CumSum": Arithmetic(sums.cumulative_sum, Holds.RUNNING_SUM),
    "Gelu": Arithmetic(activations.gelu(lambda x: x.builder.Erf(x), lambda x: x.builder.Tanh(x))),
    "RMSNormalization": Arithmetic(activations.rounded_times(2)),
    "ReduceLogSumExp": Arithmetic(activations.rounded_times(4), Holds.RUNNING_SUM),
    "RotaryEmbedding": Arithmetic(activations.rounded_times(2)),
    "Softmax": Arithmetic(activations.softmax),
    "Sum": Arithmetic(sums.in_order),
}


def arithmetic(node: ir.Node) -> Arithmetic:
    op = op_name(node)
    if op in ops.LAYERS:
        factors = {
            name: attribute(node, name) for name in ("alpha", "beta") if name in node.attributes
        }
        return Arithmetic(_product, _if_long(node, _LONGEST_PRODUCT), factors)
    if op == "Attention":
        is_built = quirk(node, FLOAT) is None
        return Arithmetic(_attention) if is_built else Arithmetic(holds=Holds.EVERY_STEP)
    if op == "AveragePool":
        holds = Holds.SUM_OF_A_MEAN | _if_long(node, _LONGEST_SUM)
        return Arithmetic(sums.window_mean, holds, {"divisor": terms(node)})
    if op in _REDUCTIONS:
        divisor = {"divisor": terms(node)} if _REDUCTIONS[op] is Holds.SUM_OF_A_MEAN else {}
        holds = _REDUCTIONS[op] | _if_long(node, _LONGEST_SUM)
        return Arithmetic(sums.reduction(sums.in_lanes(_LANES)), holds, divisor)
    if op == "BatchNormalization":
        return Arithmetic(norms.batch_norm, constants={"epsilon": norms.epsilon_of(node)})
    return _FIXED.get(op, IN_FP32)


def _if_long(node: ir.Node, most: int) -> Holds:
    return Holds.RUNNING_SUM if terms(node) > most else Holds.NOTHING
