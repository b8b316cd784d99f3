"""What a target cannot run even in fp32 is written out, and nothing else is."""

import pytest

import ampc
from tests.conversion.judging import normal, run_fp32, with_weights
from tests.helpers import parse, relative_error

INDICES = "m, i = MaxPool<kernel_shape=[2,2]>(x) f = Cast<to=1>(i) y = Add(m, f)"
PIECES = "a, b, c, d, e, f, g, h = Split<axis=3, num_outputs=8>(x) y = Sum(a, b, c, d, e, f, g, h)"
TRAINING = "y, m, v = BatchNormalization<training_mode=1>(x, p, p, mean, spread)"


def is_over_seven_pieces(node):
    return node.op_type == "Split" and len(node.output) > 7


@pytest.mark.parametrize(
    ("body", "is_illegal", "lacking"),
    [
        (INDICES, lambda node: node.op_type == "MaxPool", "webgpu"),
        (PIECES, is_over_seven_pieces, "webgpu"),
        (TRAINING, lambda node: node.op_type == "BatchNormalization", "cuda"),
    ],
)
def test_the_target_decides(body, is_illegal, lacking):
    source = parse(f"g (float[2,2,4,8] x) => (float[A,B,C,D] y) {{ {body} }}")
    with_weights(source, p=(2,), mean=(2,), spread=[1.0, 2.0])
    feeds = {"x": normal(2, 2, 4, 8)}
    for target in (lacking, "onnx"):
        model = ampc.run_passes(source, ["legalize"], target=target).model
        assert any(map(is_illegal, model.graph.node)) == (target == "onnx")
        assert relative_error(run_fp32(model, feeds), run_fp32(source, feeds)) < 1e-5


@pytest.mark.parametrize("target", ["webgpu", "cuda"])
def test_what_the_backward_pass_adds_is_written_out_too(target):
    text = """g (float[N,1,6,6] x) => (float[N,8] y) {
        c = Conv(x, w) m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) y = Flatten(m) }"""
    amp = ampc.decorate(ampc.optim.SGD(0.1), target=target)
    step = amp.minimize(with_weights(parse(text), w=(2, 1, 3, 3)), "cross_entropy:y")
    present = {node.op_type for node in step.model.graph} & {"MaxPool", "LogSoftmax"}
    assert present == ({"MaxPool", "LogSoftmax"} if target == "cuda" else set())
