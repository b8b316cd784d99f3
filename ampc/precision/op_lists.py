"""Which ops gain from 16 bits, which suffer, and which should go along with their neighbours."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ampc.graph import ops
from ampc.graph.schemas import runtime_op_names
from ampc.support.config import as_names
from ampc.support.errors import AmpcError, did_you_mean

_FP32_OPS = ops.NORMS | ops.named(
    """Acos Acosh AffineGrid Asin Asinh Atan Atanh Bernoulli BitCast BlackmanWindow ConvInteger Cos
    Cosh CumProd CumSum DequantizeLinear DequantizePacked Det DFT DynamicQuantizeLinear Exp Expm1
    GlobalLpPool HammingWindow HannWindow Log Log1p LogCumSumExp LogSoftmax LpPool MatMulInteger
    Mean MelWeightMatrix Multinomial NegativeLogLikelihoodLoss NonMaxSuppression Pow QLinearConv
    QLinearMatMul QuantizeLinear RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum
    ReduceSumSquare Sin Sinh Softmax SoftmaxCrossEntropyLoss Softplus STFT Tan TfIdfVectorizer""",
    "BiasSoftmax",
)

_GRAY_OPS = ops.named(
    """Abs Add And ArgMax ArgMin AveragePool BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Celu CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence Constant
    ConstantOfShape DepthToSpace Div Dropout Elu Equal Erf Expand EyeLike Flatten Floor Gather
    GatherElements GatherND GeGLU Gelu GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GridSample Hardmax HardSigmoid HardSwish Identity If ImageDecoder IsInf IsNaN LeakyRelu Less
    LessOrEqual Loop Max MaxPool MaxRoiPool MaxUnpool Min Mish Mod Mul Neg NonZero Not OneHot
    Optional OptionalGetElement OptionalHasElement Or Pack Pad PRelu ReduceMax ReduceMin
    RegexFullMatch Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round Scan Scatter
    ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap Shape Shrink Sigmoid Sign Size Slice Softsign
    SpaceToDepth Split SplitToSequence Sqrt Squeeze StringConcat StringNormalizer StringSplit Sub
    Sum SwiGLU Swish Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unpack
    Unsqueeze Upsample Where Xor""",
    "BiasAdd BiasGelu BiasSplitGelu FastGelu GatherBlockQuantized Gelu QuickGelu RotaryEmbedding",
)

# These are on the fp32 list for their range alone, and bf16 has fp32's range.
_GRAY_IN_BFLOAT16 = frozenset({"Softplus", "Sinh", "Cosh"})


@functools.cache
def default_lists(dtype: str) -> dict[str, str]:
    """Each op's list: ``low``, ``fp32`` or ``gray``."""
    gray = _GRAY_OPS | (_GRAY_IN_BFLOAT16 if dtype == "bfloat16" else frozenset())
    named = (("low", ops.HEAVY), ("fp32", _FP32_OPS), ("gray", gray))
    return {op: name for name, members in named for op in sorted(members)}


@dataclass(frozen=True)
class OpLists:
    """A user's changes to the default op lists.

    ``low``, ``fp32`` and ``gray`` move op types. ``fp32_nodes`` and ``fp32_tensors`` are globs of
    what to keep in fp32. ``only``, if given, confines lowering to the nodes that its globs match.
    Globs of nodes match their names and the scopes that an exporter recorded.
    """

    low: Sequence[str] = ()
    fp32: Sequence[str] = ()
    gray: Sequence[str] = ()
    fp32_nodes: Sequence[str] = ()
    fp32_tensors: Sequence[str] = ()
    only: Sequence[str] = ()

    def __post_init__(self) -> None:
        for item in fields(self):
            object.__setattr__(self, item.name, as_names(getattr(self, item.name), item.name))
        self._moves()

    def as_options(self) -> dict[str, list[str]]:
        """The lists that are not empty, as the options of the ``classify`` pass."""
        given = {item.name: list(getattr(self, item.name)) for item in fields(self)}
        return {name: words for name, words in given.items() if words}

    def _moves(self) -> dict[str, str]:
        moves: dict[str, str] = {}
        for name in ("low", "fp32", "gray"):
            for op in map(_qualified, getattr(self, name)):
                if moves.setdefault(op, name) != name:
                    raise AmpcError(f"{op} is on both the {moves[op]} list and the {name} list")
        return moves


def moved_ops(op_lists: OpLists) -> dict[str, str]:
    """The list that the user moved each op to."""
    return op_lists._moves()


def _qualified(op: str) -> str:
    known = {*default_lists("float16"), *runtime_op_names()}
    for spelling in (op, f"com.microsoft.{op}"):
        if spelling in known:
            return spelling
    if "." in op and not op.startswith("com.microsoft."):
        return op  # a custom op, written with its domain
    raise AmpcError(f"unknown op {op!r}{did_you_mean(op, sorted(known))}")
