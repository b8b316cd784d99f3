"""Families of ops that several passes treat alike."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import op_name, operand
from ampc.graph.tensors import scalar_constant

VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
"""Touch no memory."""

PICKS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Compress"})
"""Read only what they write."""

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

SHAPE_READERS = frozenset({"Shape", "Size"})

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""Name the type of a node's result."""

NOT_ON_THE_CPU_FROM_22 = frozenset({
    "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike",
    "RandomUniform", "RandomUniformLike", "RoiAlign", "Bernoulli",
})  # fmt: skip
"""ONNX Runtime's CPU provider has no kernel for these from opset 22."""

_RANDOM = {
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli",
    "Multinomial",
}  # fmt: skip


def is_random(node: ir.Node) -> bool:
    if op_name(node) == "Dropout":
        return operand(node, 2) is not None and scalar_constant(operand(node, 2)) != 0
    return op_name(node) in _RANDOM
