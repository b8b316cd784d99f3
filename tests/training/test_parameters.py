import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import ampc
from ampc.graph.query import values
from models import samples
from tests.helpers import parse, relative_error
from tests.training.compiling import Run, compile_step, gradients_of, with_weights

ANGLES = np.arange(4)[:, None] / 100 ** (np.arange(2) / 2)


def model_of(body, **weights):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ h = MatMul(x, w) {body} }}"
    return with_weights(parse(text), **{"w": (4, 4)} | weights)


def trained(model, **options):
    return set(
        compile_step(model, **{"loss": "mse:y", "level": "O0"} | options).manifest.parameters
    )


@pytest.mark.parametrize(
    ("body", "constant"),
    [
        ("y = Mul(h, c)", 0.125),
        ("y = Mul(h, c)", [0.125]),
        ("y = Add(h, c)", [1e-5]),
        ("y = Add(h, c)", np.triu(np.full((4, 4), -1e4), 1)),
        ("y = Mul(h, c)", np.tril(np.ones((4, 4)))),
        ("y = Add(h, c)", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])),
        ("y = Div(h, c)", [2, 3, 4, 5]),
        ("d = Sub(h, c) s = Abs(x) y = Div(d, s)", [2, 3, 4, 5]),
        ("a = Mul(x, c) s = Sin(a) y = Mul(h, s)", [1, 0.1, 0.01, 0.001]),
        ("big = Greater(h, c) y = Where(big, h, x)", (4,)),
        ("r = Resize(h, , c) s = ReduceSum(c) y = Mul(r, s)", [1, 1]),
        ("unused = Add(h, c) y = Relu(h)", (4,)),
    ],
)
def test_constants_are_not_trained(body, constant):
    assert trained(model_of(body, c=constant)) == {"w"}


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("y = Add(h, c)", np.zeros(4)),
        ("r = Relu(h) y = Mul(r, c)", np.ones(4)),
        ("r = Relu(h) y = Add(r, c)", np.zeros((1, 4))),
        ("y = MatMul(h, c)", np.eye(4)),
        ("y = PRelu(h, c)", [0.25]),
        ("a = MatMul(h, c) y = Sin(a)", (4, 4)),
    ],
)
def test_weights_are_trained(body, weight):
    assert trained(model_of(body, c=weight)) == {"w", "c"}


TURNS = np.outer(np.arange(32), np.arange(9)) * np.pi / 16
BANDS = np.maximum(0, 1 - np.abs(np.arange(32)[:, None] - 3 * np.arange(1, 10)) / 3)


@pytest.mark.parametrize(
    ("filters", "reason"),
    [
        (np.cos(TURNS) * np.hanning(32)[:, None], "a Fourier basis"),
        (np.stack([np.cos(TURNS), np.sin(TURNS)], -1).reshape(32, 18), "a Fourier basis"),
        (BANDS, "a bank of band filters"),
        (np.random.default_rng(0).random((32, 9)), None),
    ],
)
def test_designed_filters_are_not_trained(filters, reason):
    model = parse("g (float[n, 4] x) => (float[n, k] y) { h = MatMul(x, w) y = MatMul(h, c) }")
    step = compile_step(with_weights(model, w=(4, 32), c=filters), loss="mse:y", level="O0")
    assert step.constants.get("c") == reason
    assert ("c" in step.manifest.parameters) == (reason is None)


def test_the_bias_of_one_output_is_trained():
    model = parse("g (float[n, 4] x) => (float[n, 1] y) { h = MatMul(x, w) y = Add(h, b) }")
    assert trained(with_weights(model, w=(4, 1), b=(1,))) == {"w", "b"}


def test_frozen_batch_norm_statistics_are_constants():
    body = "y = BatchNormalization(h, gain, bias, mean, variance)"
    model = model_of(body, gain=(4,), bias=(4,), mean=(4,), variance=[1, 2, 3, 4])
    with pytest.warns(ampc.AmpcWarning, match="BatchNormalization is frozen"):
        step = compile_step(model, loss="mse:y", train=["*"])
    assert set(step.manifest.parameters) == {"w", "gain", "bias"}
    assert step.manifest.statistics == {}


def test_a_weight_that_no_gradient_reaches_is_named():
    model = model_of("r = Round(h) y = MatMul(r, v)", v=(4, 4))
    with pytest.warns(ampc.AmpcWarning, match="no gradient reaches 'w'"):
        assert trained(model) == {"v"}


def test_train_and_freeze():
    model = samples.embedding()
    assert trained(model, train=["fc.*"]) == {"fc.weight", "fc.bias"}
    assert trained(model, freeze=["*.weight"]) == {"fc.bias"}
    assert trained(model, train=["*"], freeze=["fc.bias"]) == {"embed.weight", "fc.weight"}
    assert trained(model, train=["scale", "fc.bias"]) == {"scale", "fc.bias"}


def test_weights_in_constant_nodes_and_subgraphs():
    model = parse("""g (float[1, 2] x, bool c) => (float[1, 2] y) {
        w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
        h = MatMul(x, w)
        y = If(c) <
            then_branch = yes () => (float[1, 2] a) <float[2, 2] v = {1, 0.5, 2, 3}> {
                a = MatMul(h, v)
            },
            else_branch = no () => (float[1, 2] b) { b = Neg(h) }
        >
    }""")
    step = compile_step(model, loss="mse:y", level="O0")
    x = np.ones((1, 2), np.float32)
    gradients = gradients_of(step, {"x": x, "c": np.array(True), "labels": 0 * x})
    np.testing.assert_allclose(gradients["v"], np.outer([4, 6], [16, 20]))
    assert set(gradients) == {"w", "v"}


def language_model(ending, **weights):
    text = f"g (int64[n] ids) => (float[n, 64] y) {{ h = Gather(table, ids) {ending} }}"
    return with_weights(parse(text), **weights)


def test_tied_weights_stay_tied_even_where_the_exporter_copied_them():
    table = np.random.default_rng(0).standard_normal((64, 32))
    shared = language_model("t = Transpose(table) y = MatMul(h, t)", table=table)
    copied = language_model("y = MatMul(h, head)", table=table, head=table.T)
    feeds = {"ids": np.array([1, 5, 1]), "labels": np.array([2, 3, 4])}
    steps = [compile_step(m, loss="cross_entropy:y", level="O0") for m in (shared, copied)]
    first, second = (gradients_of(step, feeds) for step in steps)
    assert list(first) == ["table"]
    assert relative_error(second, first) < 1e-6


def test_equal_new_weights_that_an_exporter_merged_are_trained_apart():
    body = """g2 = Identity(g1) a = LayerNormalization(h, g1) y = LayerNormalization(a, g2)"""
    assert trained(model_of(body, g1=np.ones(4))) == {"w", "g1", "g2"}
    assert trained(model_of(body, g1=(4,))) == {"w", "g1"}


def test_a_frozen_weight_is_stored_once_in_16_bits():
    step = compile_step(samples.embedding(), loss="mse:y", level="O2", freeze=["embed.*"])
    large = [v for v in values(step.model.graph) if v.const_value and v.const_value.size > 1024]
    assert [(v.name, v.dtype.numpy()) for v in large] == [("embed.weight", np.float16)]
    assert len(step.model.metadata_props["ampc.forward"]) < 1024


def test_an_initializer_that_is_an_input_is_not_data():
    model = model_of("y = Mul(h, c)", c=0.5)
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    assert [value.name for value in compile_step(model, loss="mse:y").data_inputs] == [
        "x",
        "labels",
    ]


LINEAR = "g (float[n, 2] x, float[2, 2] w, float[2] b) => (float[n, 2] y) { y = Gemm(x, w, b) }"
START = {"w": np.arange(4.0).reshape(2, 2), "b": np.ones(2, np.float16)}


@pytest.mark.parametrize("form", ["dict", "npz", "safetensors", "prefixed"])
def test_starting_values(form, tmp_path):
    weights = tmp_path / f"weights.{form}"
    if form == "npz":
        np.savez(weights, **START)
    elif form == "safetensors":
        save_file(START, weights)
    elif form == "prefixed":
        weights = {
            f"{p}/{name}": k * a
            for name, a in START.items()
            for p, k in [("grad", 0), ("param", 1)]
        }
    step = compile_step(parse(LINEAR), loss="mse:y", weights=START if form == "dict" else weights)
    assert relative_error(Run(step).parameters(), START) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to train.*--weights"),
        ({"weights": {"w": START["w"]}}, "no starting value for 'b'"),
        ({"weights": {"w": START["w"]}, "freeze": ["x"]}, "no starting value for 'b'"),
        ({"weights": START | {"b": np.ones(3)}}, r"'b' has shape \[3\], and the model needs \[2\]"),
        ({"weights": START | {"b": ["a", "b"]}}, "'b' is <U1"),
        ({"weights": START | {"b": [1, np.nan]}}, "'b' is empty, or starts with inf or NaN"),
        ({"weights": {"kernel": 1}}, "name no input or weight"),
        ({"weights": {"a/w": 1, "b/w": 1}}, "under each of 'a/', 'b/'"),
        ({"weights": 3}, "a dict or a file"),
        ({"weights": START, "freeze": ["*"]}, "every parameter is frozen"),
        ({"weights": START, "train": ["bias"]}, "'bias' matches no weight"),
        ({"weights": START, "freeze": ["ww"]}, "did you mean 'w'"),
    ],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(ampc.AmpcError, match=message):
        compile_step(parse(LINEAR), loss="mse:y", **options)
