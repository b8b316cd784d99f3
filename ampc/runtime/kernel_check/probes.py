"""A model of one node for each op that can be lowered, and inputs that strain it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.tensors import Array, convert_array, largest

OPSET = 21
N = "N"
"""The size that is summed over, which the stimulus ``long sum`` makes long."""

_SHORT = 96
_SIZES = {"ordinary": 1.0, "large": 300.0, "overflow": 3e4, "underflow": 2e-4, "long sum": 1.0}


@dataclass(frozen=True)
class Drawn:
    """A float operand of random numbers."""

    shape: tuple[int | str, ...]
    is_strained: bool = True
    """False for a parameter, which stays near 1 whatever the stimulus."""
    is_positive: bool = False


@dataclass(frozen=True)
class Probe:
    op: str
    operands: Sequence[Drawn | Array | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    form: str = ""
    """Tells apart the probes of one op."""
    long: int = 0
    """The length of a long sum, if the op has a sum."""
    opset: int = OPSET

    def model(self, dtype: ir.DataType) -> ir.Model:
        imports = {"": self.opset, "com.microsoft": 1}
        model = ir.Model(ir.Graph([], [], nodes=[], opset_imports=imports, name="g"), ir_version=11)
        b, inputs = Builder(model), list[ir.Value | None]()
        for index, item in enumerate(self.operands):
            if isinstance(item, Drawn):
                inputs.append(b.input(f"x{index}", dtype, item.shape).value)
            else:
                inputs.append(None if item is None else b.constant(item).value)
        domain, _, op_type = self.op.rpartition(".")
        node = ir.node(op_type, inputs, self.attributes, domain=domain)
        b.add(node)
        b.output(b.wrap(node.outputs[0]), "y")
        return model

    def stimuli(self, dtype: ir.DataType) -> Iterator[tuple[str, dict[str, Array]]]:
        """Feeds in fp32 that ``dtype`` holds exactly. The terms of a long sum have one sign."""
        for name, size in _SIZES.items():
            is_long = name == "long sum"
            if is_long and not self.long:
                continue
            rng, feeds = np.random.default_rng(0), {}
            for index, item in enumerate(self.operands):
                if isinstance(item, Drawn):
                    length = self.long if is_long else _SHORT
                    x = rng.standard_normal(
                        [length if dim == N else int(dim) for dim in item.shape]
                    )
                    x = np.abs(x) if item.is_positive or is_long else x
                    x = x * size if item.is_strained else 1 + x / 8
                    x = convert_array(x.clip(-largest(dtype), largest(dtype)), dtype)
                    feeds[f"x{index}"] = x.astype(np.float32)
            yield name, feeds


def _ints(*numbers: Any) -> Array:
    return np.array(numbers, np.int64)


def _gain(*shape: int | str) -> Drawn:
    return Drawn(shape, is_strained=False)


_X, _POSITIVE, _IMAGE = Drawn((32, N)), Drawn((32, N), is_positive=True), Drawn((2, 8, 12, N))
_TOKENS, _ROW, _CHANNEL = Drawn((2, 16, N)), _gain(N), _gain(8)
_ROWS = _ints(*range(0, 32, 2))
_PLACES = np.arange(16 * 8).reshape(16, 8) % 32
_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Flatten Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh ThresholdedRelu Transpose Trilu ArgMax ArgMin
    Dropout com.microsoft.Gelu com.microsoft.QuickGelu"""
_BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare"""


def _recurrent(op: str, gates: int, **attributes: int) -> Probe:
    weights = Drawn((1, 8 * gates, 8), is_strained=False)
    return Probe(
        op, [Drawn((N, 4, 8)), weights, weights], {"hidden_size": 8, **attributes}, long=1024
    )


PROBES = [
    *(Probe(op, [_X]) for op in _UNARY.split()),
    *(Probe(op, [_X, _X]) for op in _BINARY.split()),
    *(Probe(op, [_POSITIVE]) for op in ("Log", "Sqrt")),
    Probe("Pow", [_POSITIVE, _gain(32, N)]),
    Probe("Mod", [_X, _X], {"fmod": 1}),
    Probe("Clip", [_X]),
    Probe("Gelu", [_X], {"approximate": "tanh"}, "tanh"),
    *(Probe(f"com.microsoft.{op}", [_TOKENS, Drawn((N,))]) for op in ("BiasGelu", "FastGelu")),
    # Moving numbers
    Probe("Reshape", [_X, _ints(-1)]),
    Probe("Squeeze", [Drawn((1, N)), _ints(0)]),
    Probe("Unsqueeze", [_X, _ints(0)]),
    Probe("Expand", [_X, _ints(2, 1, 1)]),
    Probe("Tile", [_X, _ints(2, 1)]),
    Probe("Concat", [_X, _X], {"axis": 0}),
    Probe("Split", [_X], {"axis": 0, "num_outputs": 1}),
    Probe("Slice", [_X, _ints(1), _ints(-1), _ints(0)]),
    Probe("Pad", [_X, _ints(1, 1, 1, 1)]),
    Probe("Where", [np.arange(32)[:, None] % 2 == 0, _X, _X]),
    Probe("Gather", [_X, _ROWS]),
    Probe("GatherElements", [_X, _PLACES]),
    Probe("GatherND", [_X, _ROWS[:, None]]),
    Probe("ScatterElements", [_X, _PLACES[:4], Drawn((4, 8))]),
    Probe("ScatterND", [_X, _ROWS[:, None], Drawn((16, N))]),
    Probe("DepthToSpace", [_IMAGE], {"blocksize": 2}),
    Probe("SpaceToDepth", [_IMAGE], {"blocksize": 2}),
    # Sums
    *(Probe(op, [Drawn((32, N)), _ints(1)], {}, "last axis", 70_000) for op in _REDUCTIONS.split()),
    *(
        Probe(op, [Drawn((N, 32)), _ints(0)], {}, "first axis", 32_768)
        for op in ("ReduceSum", "ReduceMean")
    ),
    Probe("ReduceLogSum", [_POSITIVE, _ints(1)], long=70_000),
    Probe("ReduceProd", [Drawn((N, 3)), _ints(1)]),
    Probe("CumSum", [Drawn((4, N)), np.array(1)], long=3072),
    Probe(
        "ScatterND",
        [Drawn((2, 32)), _ints(*[[0]] * 512), Drawn((512, 32))],
        {"reduction": "add"},
        "add",
    ),
    Probe("GlobalAveragePool", [Drawn((4, 8, 4, N))], long=17_500),
    Probe("GlobalMaxPool", [_IMAGE]),
    *(Probe(op, [_IMAGE], {"kernel_shape": [3, 3]}) for op in ("AveragePool", "MaxPool")),
    *(Probe(op, [Drawn((8, N))], long=32_768) for op in ("Softmax", "LogSoftmax")),
    *(
        Probe(
            "Resize",
            [Drawn((1, 2, 4, N)), None, np.array([1, 1, 1.5, 1.5], np.float32)],
            {"mode": mode},
            mode,
            4096,
        )
        for mode in ("nearest", "linear")
    ),
    Probe("GridSample", [_IMAGE, np.full((2, 8, 8, 2), 0.3, np.float32)], opset=19),
    # Products
    Probe("MatMul", [_X, Drawn((N, 32))], long=8192),
    Probe("Gemm", [_X, _X, Drawn((32,))], {"transB": 1, "alpha": 0.3}, long=8192),
    Probe("Gemm", [_X, _X], {"transB": 1, "alpha": 1e-7}, "tiny alpha"),
    Probe("com.microsoft.FusedMatMul", [_X, _X], {"transB": 1, "alpha": 1e-7}, "tiny alpha"),
    Probe("Einsum", [_X, _X], {"equation": "ik,jk->ij"}, long=2048),
    *(
        Probe("Conv", [Drawn((1, N, 8, 8)), Drawn((16, N, 3, 3))], long=256, opset=opset)
        for opset in (OPSET, 22)
    ),
    Probe("Conv", [_IMAGE, Drawn((8, 1, 3, 3))], {"group": 8}, "depthwise"),
    Probe(
        "ConvTranspose", [Drawn((1, N, 6, 6)), Drawn((N, 8, 3, 3))], {"strides": [2, 2]}, long=512
    ),
    _recurrent("RNN", 1),
    _recurrent("GRU", 3, linear_before_reset=1),
    _recurrent("LSTM", 4),
    # Norms
    Probe("LayerNormalization", [_TOKENS, _ROW, _ROW], long=8192),
    Probe("LayerNormalization", [_TOKENS, _ROW, _ROW], {"epsilon": 1e-12}, "tiny epsilon"),
    Probe("RMSNormalization", [_TOKENS, _ROW], long=8192, opset=23),
    Probe("SimplifiedLayerNormalization", [_TOKENS, _ROW], long=8192),
    Probe("com.microsoft.SkipLayerNormalization", [_TOKENS, _TOKENS, _ROW, _ROW], long=8192),
    Probe("com.microsoft.SkipSimplifiedLayerNormalization", [_TOKENS, _TOKENS, _ROW], long=8192),
    Probe("InstanceNormalization", [_IMAGE, _CHANNEL, _CHANNEL], long=8192),
    Probe(
        "BatchNormalization",
        [_IMAGE, _CHANNEL, _CHANNEL, Drawn((8,)), Drawn((8,), is_positive=True)],
    ),
    Probe("LpNormalization", [_X], long=8192),
    Probe("RotaryEmbedding", [Drawn((1, 2, N, 16)), *[_gain(1, N, 8)] * 2], opset=23),
]
