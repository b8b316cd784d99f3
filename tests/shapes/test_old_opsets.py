"""Raising an opset keeps the results of empty tensors, and helpers build at any opset."""
# ruff: noqa: E501  (one case to a line)

import numpy as np
import pytest

import ampc
from ampc.graph import opset
from ampc.graph.builder import Builder
from ampc.graph.io.save import to_proto
from tests.autodiff.checking import normalized
from tests.helpers import parse
from tests.shapes.running import run

STORED = """float[4] scales = {1, 1, 2, 2}, float[2] two = {1, 2}, float[1] one = {2}, float[0] none = {},
    float[1,4] box = {0, 0, 1, 1}, int64[1] first = {0}"""
NODES = {
    "BatchNormalization": (7, "y = BatchNormalization<spatial=1>(x, two, two, two, two)"),
    "Clip": (7, "y = Clip<min=0.0,max=1.0>(x)"),
    "DFT": (17, "u = Transpose<perm=[0,2,3,1]>(x) y = DFT(u)"),
    "Dropout": (7, "y = Dropout<ratio=0.5>(x)"),
    "GridSample": (16, "u = Transpose<perm=[0,2,3,1]>(x) y = GridSample(x, u)"),
    "GroupNormalization": (18, "y = GroupNormalization<num_groups=1>(x, one, one)"),
    "Pad": (7, "y = Pad<pads=[0,0,1,0,0,0,0,2]>(x)"),
    "Resize": (10, "y = Resize(x, scales)"),
    "RoiAlign": (10, "b = Slice(box, first, first) i = Slice(first, first, first) y = RoiAlign(x, b, i)"),
    "Scatter": (9, "z = Sub(x, x) i = Cast<to=7>(z) y = Scatter<axis=1>(x, i, z)"),
    "Slice": (9, "y = Slice<starts=[1],ends=[9],axes=[2]>(x)"),
    "Split": (11, "y, rest = Split<axis=0>(x)"),
    "Squeeze": (11, "u = Unsqueeze<axes=[1]>(x) y = Squeeze<axes=[1]>(u)"),
    "TopK": (9, "y, i = TopK<k=1,axis=1>(x)"),
    "Unsqueeze": (11, "y = Unsqueeze<axes=[0]>(x)"),
    "Upsample": (7, "y = Upsample<scales=[1.0,1.0,2.0,2.0]>(x)"),
    **{op: (11, f"y = {op}<axis=1>(x)") for op in ("Softmax", "LogSoftmax", "Hardmax")},
    **{op: (11, f"y = {op}<axes=[1]>(x)") for op in opset._UPGRADES if op.startswith("Reduce")},
}  # fmt: skip
SHAPES = [(2, 2, 3, 2), (0, 2, 3, 2), (2, 2, 0, 2), (2, 2, 3, 0)]
TAKEN = {"DFT": 2, "GridSample": 2, "GroupNormalization": 1, "RoiAlign": 2}
"""How many of those shapes ONNX Runtime takes for the old op, if not all."""


def test_every_upgrade_is_tried():
    assert NODES.keys() == opset._UPGRADES.keys()


@pytest.mark.parametrize("op", NODES)
def test_raising_an_opset_keeps_empty_results(op):
    version, text = NODES[op]
    proto = parse(f"g (float[n,2,h,w] x) => (float[] y) <{STORED}> {{ {text} }}", version)
    for target in (13, 21):
        model = normalized(proto)
        opset.raise_opset(model, target)
        for shape in SHAPES[: TAKEN.get(op)]:
            feeds = {"x": np.random.default_rng(0).random(shape, np.float32)}
            got, wanted = (run(each, feeds)["y"] for each in (to_proto(model), proto))
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("version", [9, 11, 13, 15])
def test_sizes_are_read_at_any_opset(version):
    proto = parse("g (float[a,3,c] x) => (int64[3] y) { r = Relu(x) y = Shape(r) }", version)
    feeds = {"x": np.zeros((2, 3, 0), "f")}
    assert run(ampc.run_passes(proto, ["simplify"]).model, feeds)["y"].tolist() == [2, 3, 0]
    model = normalized(proto)
    b = Builder(model)
    x = b.wrap(model.graph.inputs[0])
    b.output(b.vector(b.size(x, 0), b.size(x, -1), b.shape(x, 1), b.shape(x, 0, -1)), "sizes")
    assert run(to_proto(model), feeds)["sizes"].tolist() == [2, 0, 3, 0, 2, 3]
