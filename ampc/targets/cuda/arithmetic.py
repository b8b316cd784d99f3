"""What CUDA's 16-bit kernels compute in. Those that are not named here work in fp32 inside."""

from __future__ import annotations

import math

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, op_name, operand, operands, produced_by
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.shapes.reductions import count, reduced_axes, terms
from ampc.graph.tensors import FLOAT, INT64, scalar_constant
from ampc.targets.arithmetic import IN_FP32, Arithmetic, Holds, Kernel
from ampc.targets.formulas import activations, attention, norms, products, sums

_BLOCK, _WARP, _ROWS_PER_THREAD, _MOST_BLOCKS = 512, 32, 4, 512

_GELU = Arithmetic(activations.gelu(lambda x: x.builder.Erf(x), lambda x: x.builder.Tanh(x)))
_FIXED = {
    **dict.fromkeys(ops.RECURRENT, Arithmetic(holds=Holds.EVERY_STEP)),
    **dict.fromkeys(("Elu", "Selu"), Arithmetic(activations.elu)),
    **dict.fromkeys(ops.named("", "BiasGelu FastGelu"), _GELU),
    **dict.fromkeys(
        ops.named("RotaryEmbedding", "RotaryEmbedding"), Arithmetic(activations.rounded_times(2))
    ),
    "CumSum": Arithmetic(sums.cumulative_sum, Holds.RUNNING_SUM),
    "ReduceSumSquare": Arithmetic(sums.reduction(sums.in_fp32), Holds.SQUARES),
    "Sign": Arithmetic(activations.sign_without_nan),
}


def arithmetic(node: ir.Node) -> Arithmetic:
    op = op_name(node)
    if op in ("ReduceSum", "ReduceMean"):
        return _reduction(node)
    if op in ("MatMul", "Gemm", "com.microsoft.FusedMatMul"):
        return _product(node)
    if op in ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention"):
        return attention.arithmetic(node, attention.in_fp32, rounds_masked_scores=False)
    if op in ("ScatterND", "ScatterElements"):
        reduction = attribute(node, "reduction")
        formula = sums.scatter_add if (op, reduction) == ("ScatterND", "add") else None
        return Arithmetic(formula, Holds.RUNNING_SUM) if reduction in ("add", "mul") else IN_FP32
    if op == "InstanceNormalization" and (dims_of(node.inputs[0]) or [None])[0] != 1:
        constants = {"epsilon": norms.epsilon_of(node)}
        return Arithmetic(norms.instance_norm_with_rounded_variance, Holds.VARIANCE, constants)
    if op in ("Gelu", "com.microsoft.Gelu"):  # these two become FastGelu and BiasGelu
        is_fast = attribute(node, "approximate") == "tanh"
        return _GELU if is_fast or produced_by(node.inputs[0], "Add") else IN_FP32
    if op == "GRU" and not attribute(node, "linear_before_reset"):  # which cuDNN does not take
        return Arithmetic(is_on_host=True)
    if op == "Sum" and len(node.inputs) > 2:
        return Arithmetic(sums.in_order)
    if op == "Resize" and attribute(node, "mode") == "linear":
        return Arithmetic(activations.rounded_times(4))
    return _FIXED.get(op, IN_FP32)


def _product(node: ir.Node) -> Arithmetic:
    """The provider multiplies the scalings on both sides of a MatMul into its ``alpha``."""
    alpha = attribute(node, "alpha", 1.0)
    if node.op_type != "Gemm":
        links = [(value.producer(), value) for value in operands(node)]
        links += [(reader, node.outputs[0]) for reader in node.outputs[0].consumers()]
        alpha *= math.prod(_factor(other) for other, link in links if len(link.uses()) == 1)
    if alpha in (0, 1):
        return IN_FP32
    return Arithmetic(products.rounded_factor(alpha), constants={"alpha": alpha})


def _factor(node: ir.Node | None) -> float:
    if node is None or op_name(node) not in ("Mul", "Div"):
        return 1.0
    second = scalar_constant(operand(node, 1))
    if node.op_type == "Div":
        return 1 / (second or 1.0)
    return second or scalar_constant(operand(node, 0)) or 1.0


def _reduction(node: ir.Node) -> Arithmetic:
    is_atomic = _may_add_atomically(node)
    formula = sums.reduction(_atomically if is_atomic else sums.in_fp32)
    holds = Holds.RUNNING_SUM if is_atomic else Holds.NOTHING
    if node.op_type == "ReduceMean":
        return Arithmetic(formula, holds | Holds.SUM_OF_A_MEAN, {"divisor": terms(node)})
    return Arithmetic(formula, holds) if is_atomic else IN_FP32


def _may_add_atomically(node: ir.Node) -> bool:
    """Over the leading axes, sizes of 1 aside, several blocks each add their sum to the result.

    Any size that depends on the input may be 1.
    """
    dims, axes = dims_of(node.inputs[0]), reduced_axes(node)
    if dims is None or axes is None:
        return True
    orders = [(dims, axes)]
    transpose = produced_by(node.inputs[0], "Transpose")
    if transpose and (before := dims_of(transpose.inputs[0])):  # the provider may move it later
        order = attribute(transpose, "perm", range(len(dims))[::-1])
        orders.append((before, sorted(order[axis] for axis in axes)))
    rows = min(_rows_of_a_block(*order) for order in orders)
    return rows < math.inf and terms(node) >= 2 * rows


def _rows_of_a_block(dims: Dims, axes: list[int]) -> float:
    """Infinite unless the axes lead."""
    reduced = [axis for axis in axes if dims[axis] != 1]
    ahead = [dims[axis] for axis in range(max(reduced, default=0)) if axis not in axes]
    if not reduced or any(isinstance(dim, int) and dim != 1 for dim in ahead):
        return math.inf
    width = min(count(dims[reduced[-1] + 1 :]), _WARP)
    return _BLOCK / 2.0 ** math.ceil(math.log2(max(width, 1))) * _ROWS_PER_THREAD


def _atomically(k: Kernel, rows: Tensor) -> Tensor:
    b, axes = k.wide, reduced_axes(k.node) or [0]
    height, width = (b.Shape(rows, start=axis, end=axis + 1).cast(FLOAT) for axis in (0, 1))
    across = b.Pow(2.0, b.Ceil(b.Log(b.Clip(width, 1.0, _WARP)) / math.log(2) - 1e-3))
    room = b.Floor(_MOST_BLOCKS / b.Clip(b.Floor(width / across), 1.0, _MOST_BLOCKS))
    blocks = b.Max(b.Min(room, b.Floor(height * across / (_BLOCK * _ROWS_PER_THREAD))), 1.0)
    ahead = b.Gather(b.Shape(k.operand(0)), [axis for axis in range(axes[-1]) if axis not in axes])
    blocks = b.Where(b.Equal(b.ReduceProd(ahead), 1), blocks.cast(INT64), 1)
    return sums.in_turn(k, k.low.ReduceSum(sums.dealt(k, rows, blocks), [0], keepdims=0))[0]
