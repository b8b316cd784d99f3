"""What a step's gradients do not compute, and that they are no less accurate for it."""

import math

import numpy as np
import pytest
from scipy.special import erf

import ampc
from ampc.graph.query import nodes
from ampc.graph.tensors import FLOAT, LOW_TYPES, convert_array
from tests.helpers import parse, relative_error
from tests.training.compiling import compile_step, gradients_of, with_weights
from tests.training.test_class_losses import cross_entropy

CLASSES = 300
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, CLASSES, (2, 7))
OWN = """p = MatMul(h, head) y = Add(p, bias) wide = Cast<to=1>(y)
    cut = Slice(wide, first, last, one) rows = Reshape(cut, matrix)
    later = Slice(labels, one, end, one) flat = Reshape(later, last)
    loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(rows, flat, bias_free)"""
SIZES = f"""<int64[1] first = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}},
    int64[1] end = {{99}}, int64[2] matrix = {{-1, {CLASSES}}}>"""


def language_model():
    text = f"""g (int64[b, s] x) => (float[b, s, {CLASSES}] y) {{
        h = Gather(table, x) p = MatMul(h, head) y = Add(p, bias) }}"""
    return with_weights(parse(text), table=(CLASSES, 8), head=(8, CLASSES), bias=(CLASSES,))


def with_own_loss():
    text = f"""g (int64[b, s] x, int64[b, s] labels) => (float loss) {SIZES} {{
        h = Gather(table, x) {OWN} }}"""
    weights = {"table": (CLASSES, 8), "head": (8, CLASSES), "bias": (CLASSES,)}
    return with_weights(parse(text), **weights, bias_free=np.linspace(1, 2, CLASSES))


def results(step, last):
    """The nodes' results of rank 2 or more whose last size is ``last``, besides a weight's."""
    found = (value for node in nodes(step.model.graph) for value in node.outputs)
    shaped = (value for value in found if value.shape is not None and len(value.shape) > 1)
    return [v for v in shaped if v.shape[-1] == last and not isinstance(v.shape[0], int)]


WEIGHTS = {"class_weights": list(np.linspace(0.5, 2, CLASSES))}
LOSSES = {
    "cross_entropy": (language_model, {"loss": "cross_entropy:y", "level": "O2"}),
    "causal_lm": (language_model, {"loss": "causal_lm:y", "dtype": "bfloat16", **WEIGHTS}),
    "smoothed": (language_model, {"loss": "causal_lm:y", "label_smoothing": 0.1, **WEIGHTS}),
    "its own": (with_own_loss, {"loss": "loss", "train": ["table", "head", "bias"]}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_makes_no_fp32_tensor_of_the_logits_size(name):
    model, options = LOSSES[name]
    step = compile_step(model(), init_loss_scaling=256, **options)
    large = results(step, CLASSES)
    assert large and {value.dtype for value in large} == {LOW_TYPES[step.manifest.dtype]}
    assert not {"ConstantOfShape", "Expand", "OneHot"} & {v.producer().op_type for v in large}
    batch = {"x": TOKENS, "labels": np.where(TOKENS % 5, TOKENS[::-1], -100)}
    exact = compile_step(model(), **options | {"level": "O0"})
    got, wanted = (ampc.Trainer(each, device="cpu").gradients(batch) for each in (step, exact))
    assert relative_error(got, wanted) < (2e-2 if "dtype" in options else 2e-3)


@pytest.mark.parametrize("name", ["causal_lm", "smoothed"])
def test_cuda_has_the_kernels_of_a_16_bit_cross_entropy(name, null_device, tmp_path):
    model, options = LOSSES[name]
    compile_step(model(), **options | {"dtype": "bfloat16"}).save(tmp_path / "step.onnx")
    plan = null_device.plan(tmp_path / "step.onnx", {"x": TOKENS, "labels": TOKENS})
    assert plan["cpu_float_ops"] == {} and plan["copies_to_host"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"target": "webgpu"},
        {"op_lists": ampc.OpLists(fp32=["MatMul"])},
        {"op_lists": ampc.OpLists(fp32=["LogSoftmax"])},
    ],
)
def test_the_softmax_is_fp32_where_the_logits_are_or_its_kernel_is_inexact(options):
    step = compile_step(language_model(), loss="cross_entropy:y", level="O2", **options)
    (softmax,) = (node for node in step.model.graph if node.op_type == "Softmax")
    assert softmax.outputs[0].dtype == FLOAT


@pytest.mark.parametrize("dtype", LOW_TYPES)
@pytest.mark.parametrize(("lead", "offset"), [(0, 0), (14, 0), (14, -200), (-40, 90)])
def test_the_loss_of_16_bit_logits_keeps_its_digits_however_sure_the_model_is(dtype, lead, offset):
    labels = TOKENS[0]
    logits = RANDOM.standard_normal((7, CLASSES)) + lead * np.eye(CLASSES)[labels] + offset
    logits = convert_array(logits, LOW_TYPES[dtype]).astype(np.float64)
    model = parse(f"g (float[7, 7] x) => (float[7, {CLASSES}] y) {{ y = MatMul(x, w) }}")
    options = {"loss": "cross_entropy:y", "dtype": dtype, "init_loss_scaling": 2**14}
    trainer = ampc.Trainer(compile_step(with_weights(model, w=logits), **options), device="cpu")
    batch, rounding = {"x": np.eye(7), "labels": labels}, 1e-3 if dtype == "float16" else 8e-3
    loss, gradient = cross_entropy(logits, labels, np.ones(CLASSES), 0)
    assert relative_error(trainer.gradients(batch)["w"], gradient) < rounding
    assert trainer.step(batch).loss == pytest.approx(loss, rel=rounding)


def test_logits_that_are_masked_or_far_out_give_the_plain_loss():
    logits = np.full((2, CLASSES), -np.inf)
    logits[0, :2], logits[1, 5] = (-1e7, -1e7), 3
    model = parse(f"g (float[2, {CLASSES}] x) => (float[2, {CLASSES}] y) {{ y = Add(x, w) }}")
    step = compile_step(
        with_weights(model, w=np.zeros(CLASSES)), loss="cross_entropy:y", level="O0"
    )
    trainer, batch = ampc.Trainer(step, device="cpu"), {"x": logits, "labels": [1, 5]}
    wanted = np.pad([0.25, -0.25], (0, CLASSES - 2))
    np.testing.assert_allclose(trainer.gradients(batch)["w"], wanted, atol=1e-7)
    assert trainer.step(batch).loss == pytest.approx(math.log(2) / 2)


ATTENTION = """g (float[b, 2, s, 8] x, bool[b, 2, s, s] kept) => (float[b, 2, s, 8] y)
    <float zero = {0}, float ratio = {0.25}, bool on = {1}, float fill = {%s}> {
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) t = Transpose<perm=[0, 1, 3, 2]>(k)
    scores = MatMul(q, t) m = Where(kept, scores, fill) p = Softmax(m)
    n = IsNaN(p) g = Where(n, zero, p) d = Dropout(g, ratio, on) y = MatMul(d, v) }"""


@pytest.mark.parametrize(("fill", "guards"), [("-1e9", 0), ("-inf", 1)])
def test_attention_sums_over_no_scores_and_guards_only_against_what_can_be(fill, guards):
    model = with_weights(parse(ATTENTION % fill), wq=(8, 8), wk=(8, 8), wv=(8, 8))
    step = compile_step(model, loss="mse:y", level="O2", init_loss_scaling=8)
    graph = step.model.graph
    summed = [node.inputs[0].shape for node in graph if node.op_type == "ReduceSum"]
    assert [shape[-1] for shape in summed if shape and len(shape) == 4] == [8]
    assert sum(node.op_type == "IsNaN" for node in graph) == guards
    x, kept = RANDOM.standard_normal((1, 2, 9, 8), np.float32), RANDOM.random((1, 2, 9, 9)) < 0.6
    kept[0, 0, 3] = False
    found = gradients_of(step, {"x": x, "kept": kept, "labels": x})
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in found.values())


def _tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "y = Gelu(h)": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    'y = Gelu<approximate="tanh">(h)': _tanh_gelu,
    "s = Sigmoid(h) y = Mul(h, s)": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


@pytest.mark.parametrize("text", ACTIVATIONS)
def test_slopes_hold_in_fp16_from_zero_to_far_out(text):
    x = np.float16([*np.linspace(-8, 8, 257), -5000, -300, -40, 1e-6, 40, 300, 5000]).astype(float)
    model = parse(f"""g (float[1, 1] x) => (float[1, 1] out) {{
        h = MatMul(x, w) {text} out = MatMul(y, ones) }}""")
    model = with_weights(model, w=x[None], ones=np.ones((x.size, 1)))
    step = compile_step(model, loss="l1:out", train=["w"], level="O2", init_loss_scaling=1)
    got = gradients_of(step, {"x": np.ones((1, 1), "f"), "labels": np.zeros((1, 1), "f")})["w"][0]
    function = ACTIVATIONS[text]
    np.testing.assert_allclose(got, (function(x + 1e-5) - function(x - 1e-5)) / 2e-5, atol=4e-3)


def test_a_rule_of_ones_own_is_not_cut_short(monkeypatch):
    from ampc.autodiff.table import RULES, Rule

    monkeypatch.setitem(RULES, "Sigmoid", Rule(lambda op, dy: None))
    model = parse("g (float[3] x) => (float[3] y) { h = Mul(x, w) s = Sigmoid(h) y = Mul(h, s) }")
    step = compile_step(with_weights(model, w=[0, 1, 2]), loss="l1:y", train=["w"], level="O0")
    got = gradients_of(step, {"x": np.ones(3, "f"), "labels": -np.ones(3, "f")})["w"]
    np.testing.assert_allclose(got * 3, 1 / (1 + np.exp(-np.arange(3))), rtol=1e-5)


def test_a_pointwise_convolution_of_large_images_moves_no_axis_of_them():
    model = parse("g (float[n, 4, 8, 8] x) => (float[n, 6, 8, 8] y) { y = Conv(x, w, c) }")
    step = compile_step(with_weights(model, w=(6, 4, 1, 1), c=(6,)), loss="mse:y", level="O2")
    for node in (node for node in step.model.graph if node.op_type == "Transpose"):
        assert list(node.attributes["perm"].value) == [0, 2, 1]  # which the runtime folds into
        assert [reader.op_type for reader in node.outputs[0].consumers()] == ["MatMul"]


@pytest.mark.slow
@pytest.mark.webgpu
@pytest.mark.parametrize("target", ["webgpu", "cuda"])
def test_webgpu_runs_the_lean_forms(target):
    """A step for CUDA has a 16-bit cross-entropy, and a Sum that WebGPU lacks."""
    text = f"""g (int64[b, s] x, int64[b, s] kinds) => (float[b, s, {CLASSES}] y) {{
        e = Gather(table, x) f = Gather(types, kinds) h = Add(e, f)
        q = MatMul(h, wq) k = MatMul(h, wk) t = Transpose<perm=[0, 2, 1]>(k) scores = MatMul(q, t)
        p = Softmax(scores) o = MatMul(p, h) a = Gelu<approximate="tanh">(o)
        y = MatMul(a, head) }}"""
    shapes = {"table": (CLASSES, 4), "types": (2, 4), "wq": (4, 4), "wk": (4, 4)}
    model = with_weights(parse(text), **shapes, head=(4, CLASSES))
    batch = {"x": TOKENS, "kinds": TOKENS % 2, "labels": TOKENS}
    low = compile_step(model, loss="causal_lm:y", level="O2", target=target, init_loss_scaling=64)
    exact = ampc.Trainer(compile_step(model, loss="causal_lm:y", level="O0"), device="cpu")
    trainer = ampc.Trainer(low, device="webgpu")
    assert relative_error(trainer.gradients(batch), exact.gradients(batch)) < 1e-2
    assert trainer.step(batch).loss == pytest.approx(exact.step(batch).loss, rel=5e-3)
