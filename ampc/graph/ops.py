"""The table of op traits: what is true of an op for every pass, by the name ``op_name`` gives."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import attribute, element_type, is_float_cast, op_name, operand, operands
from ampc.graph.tensors import FLOATS, scalar_constant


def named(standard: str, microsoft: str = "") -> frozenset[str]:
    """The ops in two lists of words: the standard's, and those of ``com.microsoft``."""
    return frozenset([*standard.split(), *(f"com.microsoft.{op}" for op in microsoft.split())])


VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
"""Touch no memory."""

PICKS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Compress"})
"""Read only what they write."""

REARRANGES = VIEWS | {"Transpose", "Expand", "Slice", "Tile"}
"""Give their first operand's numbers, in places that only sizes decide."""

MOVES = VIEWS | PICKS | {
    "Transpose", "Concat", "Split", "Expand", "Tile", "Pad", "Where", "Trilu", "DepthToSpace",
    "SpaceToDepth", "ScatterElements", "ScatterND", "ReverseSequence", "SequenceAt",
    "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence", "ConcatFromSequence",
}  # fmt: skip
"""Rearrange numbers without changing them, unless given a reduction."""

EXACT = MOVES | {
    "Constant", "ConstantOfShape", "Relu", "Neg", "Abs", "Max", "Min", "MaxPool",
    "If", "Loop", "Scan",
}  # fmt: skip
"""Give results that their inputs' type holds exactly."""

NO_ARITHMETIC = EXACT | {"Cast", "SequenceMap"}
"""Compute no new float."""

LAYERS = named("Conv ConvTranspose Einsum Gemm MatMul")
"""Multiply their first two operands, and add a third if there is one."""

RECURRENT = named("GRU LSTM RNN")

HEAVY = LAYERS | RECURRENT | named(
    "Attention CausalConvWithState DeformConv GroupedMatMul LinearAttention",
    """Attention FusedMatMul GroupQueryAttention MatMulNBits MultiHeadAttention NhwcConv
    PackedAttention PackedMultiHeadAttention TransposeMatMul""",
)  # fmt: skip
"""Hold matrix products or convolutions, and so nearly all of a network's arithmetic."""

AFFINE_NORMS = named(
    """BatchNormalization GroupNormalization InstanceNormalization LayerNormalization
    RMSNormalization SimplifiedLayerNormalization"""
)
"""Norms whose second operand is a scale, and whose third, if any, is a bias."""

NORMS = AFFINE_NORMS | named(
    "LpNormalization LRN MeanVarianceNormalization",
    "EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization",
)

SKIP_NORM_BIAS = {
    "com.microsoft.SkipLayerNormalization": 4,
    "com.microsoft.SkipSimplifiedLayerNormalization": 3,
}
"""Norms of the sum of their first two operands and a bias, each with the bias's position."""

COMMUTATIVE = named("Add And Equal Max Mean Min Mul Or Sum Xor")

COMPARISONS = named("Equal Greater GreaterOrEqual Less LessOrEqual")

PRODUCTS = LAYERS | {"Mul"}
"""Linear in each factor while the others are fixed."""

RANDOM = named(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
"""Always draw numbers. Dropout does so in training only: see ``is_random``."""

NO_GRADIENT = named(
    """Bernoulli Ceil DynamicQuantizeLinear EyeLike Floor Hardmax RandomNormalLike
    RandomUniformLike Round Sign"""
)
"""Have float results that do not change with a small change of their operands, or are
taken not to, as a quantization scale is."""

SHAPE_READERS = frozenset({"Shape", "Size"})

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""Name the type of a node's result."""

NOT_ON_THE_CPU_FROM_22 = frozenset({
    "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike",
    "RandomUniform", "RandomUniformLike", "RoiAlign", "Bernoulli",
})  # fmt: skip
"""ONNX Runtime's CPU provider has no kernel for these from opset 22."""

_LINEAR_IN_FIRST = REARRANGES | PICKS | named(
    """AveragePool Cast Col2Im CumSum DepthToSpace Div Dropout GlobalAveragePool MaxUnpool Neg
    ReduceMean ReduceSum Resize ReverseSequence SpaceToDepth Split Trilu"""
)  # fmt: skip
_LINEAR_IN_ALL = named("Add Concat Mean Sub Sum")
_LINEAR_IN = {"Where": (1, 2), "ScatterElements": (0, 2), "ScatterND": (0, 2), "Pad": (0, 2)}


def is_random(node: ir.Node) -> bool:
    if op_name(node) == "Dropout":
        return operand(node, 2) is not None and scalar_constant(operand(node, 2)) != 0
    return op_name(node) in RANDOM


def linear_operands(node: ir.Node) -> list[list[int]]:
    """Each set of operands, by position, which scales the result when all of it is scaled."""
    op = op_name(node)
    if element_type(node.outputs[0]) not in FLOATS or (op == "Cast" and not is_float_cast(node)):
        return []
    count = len(operands(node))
    if op in _LINEAR_IN_ALL:
        return [list(range(count))]
    if op in _LINEAR_IN and attribute(node, "reduction", "none") != "mul":
        return [[index for index in _LINEAR_IN[op] if operand(node, index) is not None]]
    if op in PRODUCTS:
        factors = count if op == "Einsum" else 2
        return [[factor, *range(factors, count)] for factor in range(factors)]
    is_affine = op == "Resize" and attribute(node, "extrapolation_value", 0.0) != 0
    return [[0]] if op in _LINEAR_IN_FIRST and not is_affine and not is_random(node) else []
