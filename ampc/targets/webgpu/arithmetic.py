"""What WebGPU's fp16 shaders compute in: fp16 nearly throughout, sums included."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, op_name
from ampc.graph.shapes.reductions import terms
from ampc.targets.arithmetic import IN_FP32, Arithmetic, Holds
from ampc.targets.formulas import activations, attention, norms, products, sums

_LANES = 64
_LONGEST_SUM = 128  # of terms that may all have one sign
_LONGEST_PRODUCT = 8192  # where its error passes 1%
_REDUCTIONS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceLogSum"), Holds.NOTHING),
    **dict.fromkeys(("ReduceSumSquare", "ReduceL2", "ReduceLogSumExp"), Holds.SQUARES),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), Holds.SUM_OF_A_MEAN),
}
_LAYER_NORMS = ops.named(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    "SkipLayerNormalization SkipSimplifiedLayerNormalization",
)
_FUNCTIONS = {
    "Acosh": activations.acosh, "Asinh": activations.asinh, "Atanh": activations.atanh,
    "Cosh": activations.cosh, "Erf": activations.erf, "Exp": activations.exp,
    "Sigmoid": activations.sigmoid, "Sinh": activations.sinh, "Softplus": activations.softplus,
    "Tanh": activations.tanh,
}  # fmt: skip
_FIXED = {
    **{op: Arithmetic(activations.of_operand(function)) for op, function in _FUNCTIONS.items()},
    **dict.fromkeys(_LAYER_NORMS, Arithmetic(norms.layer_norm, Holds.INVERSE_DEVIATION)),
    **dict.fromkeys(
        ops.named("Gelu", "BiasGelu FastGelu Gelu"),
        Arithmetic(activations.gelu(activations.erf, activations.tanh)),
    ),
    **dict.fromkeys(
        ops.named("RotaryEmbedding", "RotaryEmbedding"), Arithmetic(activations.rounded_times(2))
    ),
    "CumSum": Arithmetic(sums.cumulative_sum, Holds.RUNNING_SUM),
    "Elu": Arithmetic(activations.elu),
    "InstanceNormalization": Arithmetic(
        norms.instance_norm_with_rounded_gain, Holds.INVERSE_DEVIATION
    ),
    "Relu": Arithmetic(activations.relu_without_nan),
    "Softmax": Arithmetic(activations.softmax),
    "com.microsoft.QuickGelu": Arithmetic(activations.quick_gelu),
}


def arithmetic(node: ir.Node) -> Arithmetic:
    op = op_name(node)
    if op in ops.LAYERS:
        factors = {
            name: attribute(node, name) for name in ("alpha", "beta") if name in node.attributes
        }
        return Arithmetic(products.running_sums, _if_long(node, _LONGEST_PRODUCT), factors)
    if op in ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention"):
        return attention.arithmetic(node, products.term_by_term, rounds_masked_scores=True)
    if op == "AveragePool":
        holds = Holds.SUM_OF_A_MEAN | _if_long(node, _LONGEST_SUM)
        return Arithmetic(sums.window_mean, holds, {"divisor": terms(node)})
    if op in _REDUCTIONS:
        divisor = {"divisor": terms(node)} if _REDUCTIONS[op] is Holds.SUM_OF_A_MEAN else {}
        holds = _REDUCTIONS[op] | _if_long(node, _LANES * _LONGEST_SUM)
        return Arithmetic(sums.reduction(sums.in_lanes(_LANES)), holds, divisor)
    if op == "BatchNormalization":
        return Arithmetic(norms.batch_norm, constants={"epsilon": norms.epsilon_of(node)})
    if op in ("ScatterND", "ScatterElements") and attribute(node, "reduction") in ("add", "mul"):
        return Arithmetic(holds=Holds.RUNNING_SUM)
    return _FIXED.get(op, IN_FP32)


def _if_long(node: ir.Node, most: int) -> Holds:
    return Holds.RUNNING_SUM if terms(node) > most else Holds.NOTHING
