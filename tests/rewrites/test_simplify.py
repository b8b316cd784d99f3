import numpy as np
import pytest

from ampc.graph import marks
from ampc.graph.query import nodes
from ampc.graph.verify import verify
from ampc.rewrite.simplify.sweep import simplify
from tests.autodiff.checking import normalized, run
from tests.helpers import parse

INPUTS = "float[N,4] x, float[4,4] w, float[N,T,4] z"
CONSTANTS = """<
    int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] flat = {-1}, int64[2] pairs = {-1, 2},
    int64[2] halves = {2, 2}, float one = {1}, float two = {2}, float also_two = {2},
    float[2,2] square = {1, 2, 3, 4}, int64[4] no_pads = {0, 0, 0, 0}, int64[3] lead = {1, 1, 1}>"""
RANDOM = np.random.default_rng(0)
FEEDS = {
    name: RANDOM.standard_normal(shape, np.float32)
    for name, shape in {"x": (3, 4), "w": (4, 4), "z": (3, 5, 4)}.items()
}


def model_of(body, outputs="float[] y", inputs=INPUTS):
    return normalized(parse(f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}"))


def simplified(model):
    simplify(model)
    verify(model)
    return " ".join(node.op_type for node in nodes(model.graph))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Mul(x, two) b = Mul(also_two, x) y = Add(a, b)", "Mul Add"),
        ("a = Sub(x, two) b = Sub(two, x) y = Mul(a, b)", "Sub Sub Mul"),
        ("a = Softmax<axis=0>(x) b = Softmax(x) y = Add(a, b)", "Softmax Softmax Add"),
        ("a = Transpose<perm=[1,2,0]>(z) y = Transpose<perm=[1,0,2]>(a)", "Transpose"),
        ("a = Transpose(z) b = Transpose(a) y = Relu(b)", "Relu"),
        ("a = Unsqueeze(x, a0) y = Transpose<perm=[1,0,2]>(a)", "Reshape"),
        ("a = Transpose(x) b = Transpose(w) y = Gemm<transA=1>(a, b)", "Gemm"),
        ("a = Transpose(w) y = MatMul(x, a)", "Gemm"),
        ("a = Gemm<transB=1,alpha=2.0>(x, w) y = Transpose(a)", "Gemm"),
        ("a = Gemm(x, w, two) y = Transpose(a)", "Gemm Transpose"),
        ("a = Flatten(z) b = Reshape(a, flat) y = Reshape(b, pairs)", "Reshape"),
        ("s = Shape(z) a = Flatten(z) b = Reshape(a, s) y = Relu(b)", "Relu"),
        ("s = Shape<end=2>(z) t = Concat<axis=0>(s, halves) y = Reshape(z, t)", "Reshape"),
        ("s = Shape(w) n = Gather(s, a0) f = Cast<to=1>(n) y = Div(x, f)", "Cast Div"),
        (
            "a = Identity(x) c = Mul(one, a) d = Pad(c, no_pads) y = Relu(d)",
            "Relu",
        ),
        ("a = Neg(x) b = Neg(a) c = Concat<axis=0>(b) y = Div(one, c)", "Div"),
        ("o = Reshape(one, lead) y = Mul(x, o)", "Reshape Mul"),
        ("s = Shape(x) e = Expand(two, s) y = Mul(e, x)", "Mul"),
        ("a = Div(z, two) b = Reshape(a, pairs) y = MatMul(b, square)", "Reshape Div MatMul"),
        ("y = Identity(x)", "Identity"),
    ],
)
def test_rewrites_keep_the_result(body, left):
    model = model_of(body)
    expected = run(model, FEEDS)["y"]
    assert simplified(model) == left
    np.testing.assert_allclose(run(model, FEEDS)["y"], expected, rtol=1e-5, atol=1e-6, strict=True)


def test_sizes_are_read_from_the_inputs():
    model = model_of("a = Relu(z) b = Flatten<axis=2>(a) y = Shape(b)", "int64[2] y")
    assert "Relu" not in simplified(model)
    assert run(model, FEEDS)["y"].tolist() == [15, 4]


def test_random_ops_are_not_shared():
    model = model_of("a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b)")
    assert simplified(model) == "RandomUniformLike RandomUniformLike Sub"


def test_parameters_are_not_folded():
    model = model_of(
        "a = Mul(x, one) b = Mul(a, two) c = Mul(a, also_two) y = Add(b, c)",
        inputs=f"{INPUTS}, float one, float two",
    )
    assert simplified(model) == "Mul Mul Mul Add"


def test_outputs_keep_their_names():
    model = model_of(
        "y = Relu(x) twin = Relu(x) copy = Identity(y)", "float[] y, float[] twin, float[] copy"
    )
    simplified(model)
    assert list(run(model, FEEDS)) == ["y", "twin", "copy"]


@pytest.mark.parametrize(
    ("mark", "left"),
    [
        ({marks.ROLE: marks.Role.BACKWARD}, "Tanh Add"),
        ({marks.KEEP_FP32: "a test"}, "Tanh Tanh Add"),
        ({marks.AT_INFERENCE: 0}, "Tanh Tanh Add"),
    ],
)
def test_marks_decide_what_is_shared(mark, left):
    model = model_of("a = Tanh(x) b = Tanh(x) y = Add(a, b)")
    model.graph[1].meta.update(mark)
    assert simplified(model) == left
    assert marks.role(model.graph[0]) == marks.Role.FORWARD


def test_the_prediction_that_a_loss_reads_keeps_its_name():
    model = model_of("a = Tanh(x) logits = Identity(a) y = ReduceSum(logits)")
    model.graph[2].meta[marks.ROLE] = marks.Role.LOSS
    simplified(model)
    assert model.graph[-1].inputs[0].name == "logits"


def test_a_branch_shares_nothing_with_what_follows_it():
    body = """n = Size(x) c = Cast<to=9>(n)
        a = If(c) <then_branch = t () => (float[] p) { u = Tanh(x) v = Tanh(x) p = Add(u, v) },
                   else_branch = e () => (float[] q) { q = Identity(x) }>
        b = Tanh(x) y = Add(a, b)"""
    model = model_of(body)
    assert simplified(model) == "Size Cast If Tanh Add Identity Tanh Add"
    np.testing.assert_allclose(run(model, FEEDS)["y"], 3 * np.tanh(FEEDS["x"]), atol=1e-5)
