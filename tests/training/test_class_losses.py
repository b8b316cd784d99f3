"""Cross-entropy's options, against float64 formulas, and the checks on labels."""

import warnings

import numpy as np
import pytest
from scipy.special import log_softmax

import ampc
from tests.helpers import parse, relative_error
from tests.training.compiling import with_weights

RANDOM = np.random.default_rng(0)
TOKENS = np.array([[1, 4, 2, 0, 3], [2, 3, 1, 4, 4]])


def minimize(model, loss, level="O0", **options):
    return ampc.decorate(ampc.optim.SGD(0.1), level=level).minimize(model, loss, **options)


def trainer_of(model, loss, **options):
    return ampc.Trainer(minimize(model, loss, **options), device="cpu")


def language_model(tail="y = MatMul(h, head)", inputs="", output="float[b, s, 5] y"):
    text = f"g (int64[b, s] x{inputs}) => ({output}) {{ h = Gather(table, x) {tail} }}"
    return with_weights(parse(text), table=(6, 3), head=(3, 5))


def cross_entropy(x, labels, weights, smoothing):
    """The loss and its gradient, with the classes last."""
    hot, counted = labels[..., None] == np.arange(len(weights)), (labels != -100)[..., None]
    target = counted * weights * ((1 - smoothing) * hot + smoothing / len(weights))
    target, log_p = target / (hot * weights).sum(), log_softmax(x, -1)
    return -(target * log_p).sum(), np.exp(log_p) * target.sum(-1, keepdims=True) - target


@pytest.mark.parametrize(
    ("kind", "axis", "weights", "smoothing"),
    [
        ("cross_entropy", 1, None, 0),
        ("cross_entropy", -1, [0.01, 0.02, 0, 0.04], 0),
        ("cross_entropy", -3, [1, 2, 0.5, 3], 0.2),
        ("causal_lm", -1, None, 0),
        ("causal_lm", 1, [1, 2, 0.5, 3], 0.1),
    ],
)
def test_the_loss_its_gradient_and_the_accuracy(kind, axis, weights, smoothing):
    x, labels = RANDOM.standard_normal((2, 5, 4)) * 2, np.where(TOKENS == 4, -100, TOKENS)
    logits = np.moveaxis(x, -1, axis)
    dims = ", ".join(map(str, logits.shape))
    model = parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Add(x, w) }}")
    options = {"class_axis": axis, "class_weights": weights, "label_smoothing": smoothing}
    trainer = trainer_of(with_weights(model, w=logits), f"{kind}:y", train=["w"], **options)
    batch = {"x": np.zeros(logits.shape), "labels": labels}
    if kind == "causal_lm":
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    loss, gradient = cross_entropy(x, labels, np.array(weights or [1] * 4), smoothing)
    evaluation = trainer.evaluate(batch)
    assert evaluation.loss == pytest.approx(loss, rel=1e-6)
    assert evaluation.accuracy == pytest.approx((x.argmax(-1) == labels)[labels >= 0].mean())
    assert relative_error(trainer.gradients(batch)["w"], np.moveaxis(gradient, -1, axis)) < 1e-6


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("cross_entropy:y", {"class_axis": 3}, "class_axis is 3, but 'y' has shape"),
        ("cross_entropy:y", {"class_weights": [1, 2]}, "has 2 numbers, but 'y' has 5 classes"),
        ("cross_entropy:y", {"class_weights": [1, -1, 1, 1, 1]}, "at least 0"),
        ("cross_entropy:y", {"class_weights": {0: 1}}, "a number for each class"),
        ("mse:y", {"class_axis": 1}, "need the loss cross_entropy"),
        ("causal_lm:head", {"class_axis": 5}, "class_axis is 5"),
    ],
)
def test_options_that_do_not_fit_are_refused(loss, options, message):
    with pytest.raises(ampc.AmpcError, match=message):
        minimize(language_model(), loss, **options)


@pytest.mark.parametrize(
    "tail", ["Identity(p)", "Cast<to=1>(p)", "Dropout(p)", "Transpose<perm=[0, 1, 2]>(p)"]
)
def test_probabilities_are_seen_through_no_ops(tail):
    model = language_model(f"z = MatMul(h, head) p = Softmax(z) y = {tail}")
    with pytest.warns(ampc.AmpcWarning, match="expects logits; give it 'z'"):
        minimize(model, "cross_entropy:y")


OWN = """y = MatMul(h, head)  z = Transpose<perm=[0, 2, 1]>(y)  t = Identity(labels)
    loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(z, t)"""


def own_loss():
    return language_model(OWN, ", int64[b, s] labels", "float loss")


@pytest.mark.parametrize(
    ("model", "loss", "labels", "message"),
    [
        (language_model, "cross_entropy:y", TOKENS, "learns to copy each token"),
        (language_model, "cross_entropy:y", np.where(TOKENS, TOKENS, -100), "learns to copy"),
        (own_loss, "loss", TOKENS, "learns to copy each token"),
        (language_model, "causal_lm:y", np.roll(TOKENS, -1, 1), "shifts them again"),
        (language_model, "causal_lm:y", TOKENS, None),
        (language_model, "cross_entropy:y", np.roll(TOKENS, -1, 1), None),
    ],
)
def test_a_wrong_shift_is_warned_of_at_compile_and_once_in_training(model, loss, labels, message):
    batch = {"x": TOKENS, "labels": labels}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = trainer_of(model(), loss, data=iter([batch]))
        trainer.step(batch)
        trainer.step(batch)
    assert [message in str(w.message) for w in caught] == ([True] * 2 if message else [])


def spans():
    return with_weights(
        parse("g (float[b, s, 3] x) => (float[b, s] y) { y = MatMul(x, w) }"), w=(3,)
    )


def picked():
    """The number of rows depends on the input's values."""
    text = """g (float[b, s, 3] x) => (float[n, s] y) <float zero = {0}> {
        z = MatMul(x, w)  top = ReduceMax<keepdims=0>(x, axes)  kept = Greater(top, zero)
        y = Compress<axis=0>(z, kept) }"""
    return with_weights(
        parse(text.replace("<float zero", "<int64[2] axes = {1, 2}, float zero")), w=(3,)
    )


@pytest.mark.parametrize(
    ("model", "loss", "good", "bad", "message"),
    [
        (spans, "cross_entropy:y", [0, 4], [0, -1], "holds -1, but the model has 5 classes"),
        (spans, "cross_entropy:y", [-100, 4], [0, 5], "holds 5, but the model has 5 classes"),
        (spans, "bce_with_logits:y", np.ones((2, 5)), -np.ones((2, 5)), "needs 0 to 1"),
        (spans, "mse:y", np.ones((2, 5)), np.ones((1, 5)), "must have 2"),
        (picked, "l1:y", np.ones((2, 5)), np.ones((1, 5)), r"must have \[2, 5\]"),
        (picked, "cross_entropy:y", [0, 1], [0], r"must have \[2\]"),
        (own_loss, "loss", TOKENS[::-1], -TOKENS, "holds -1, but the model has 5 classes"),
        (own_loss, "loss", TOKENS[::-1], TOKENS[:1], "must have"),
        (language_model, "causal_lm:y", [[5, 4, 2, 0, 3]] * 2, TOKENS + 1, "holds 5"),
    ],
)
def test_bad_labels_are_refused_by_a_stored_step(model, loss, good, bad, message, tmp_path):
    minimize(model(), loss).save(tmp_path / "step.onnx")
    trainer = ampc.Trainer(tmp_path / "step.onnx", device="cpu")
    x = np.ones((2, 5, 3)) if model in (spans, picked) else TOKENS
    trainer.step({"x": x, "labels": good})
    for run in (trainer.step, trainer.evaluate):
        with pytest.raises(ampc.AmpcError, match=message):
            run({"x": x, "labels": bad})
    assert trainer.steps == 1


@pytest.mark.filterwarnings("error")
def test_the_probe_does_not_take_a_size_from_the_labels():
    model = parse("""g (float[n, 3, h, w] x) => (float[n, 4, a] y) <int64[3] flat = {0, 4, -1}> {
        c = Conv(x, k)  d = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)
        fine = Reshape(c, flat)  coarse = Reshape(d, flat)  y = Concat<axis=2>(fine, coarse) }""")
    minimize(with_weights(model, k=(4, 3, 1, 1)), "mse:y", level="O1")
