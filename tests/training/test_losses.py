import numpy as np
import pytest
from scipy.special import expit, log_softmax

import ampc
from ampc import optim
from models import samples
from tests.helpers import parse, relative_error
from tests.training.compiling import Run, compile_step, with_weights


def run_on(logits, labels, loss, **options):
    """The loss, and its gradient with respect to ``logits``."""
    dims = ", ".join(map(str, logits.shape))
    model = parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Add(x, w) }}")
    step = compile_step(
        with_weights(model, w=logits), loss=loss, level="O0", train=["w"], **options
    )
    run = Run(step)
    assert not run.step({"x": np.zeros(logits.shape, np.float32), "labels": labels})
    return run.loss, run.gradients()["w"]


@pytest.mark.parametrize(
    ("kind", "value", "slope"),
    [
        ("mse", lambda x, y: (x - y) ** 2, lambda x, y: 2 * (x - y)),
        ("l1", lambda x, y: abs(x - y), lambda x, y: np.sign(x - y)),
        ("bce_with_logits", lambda x, y: np.logaddexp(0, x) - x * y, lambda x, y: expit(x) - y),
    ],
)
def test_elementwise_losses(kind, value, slope):
    x = np.array([[0, 200, -200], [0.5, -1, 3]])
    y = np.array([[1, 0, 1], [0.2, 0, 1]], np.float32)
    loss, gradient = run_on(x, y, f"{kind}:y")
    assert loss == pytest.approx(value(x, y).mean(), rel=1e-6)
    assert relative_error(gradient, slope(x, y) / x.size) < 1e-6


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("ignored", [None, 1])
@pytest.mark.parametrize("rows", [(), (6,), (2, 3), (2, 1, 3)])
def test_cross_entropy(rows, ignored, smoothing):
    x = np.random.default_rng(0).standard_normal((*rows, 4)) * 3
    labels = np.resize([3, -100 if ignored is None else ignored, 0, 2], rows)
    counts = labels != (ignored or -100)
    target = (1 - smoothing) * (labels[..., None] == np.arange(4)) + smoothing / 4
    weight = counts[..., None] / counts.sum()
    options = {"ignore_index": ignored, "label_smoothing": smoothing}
    loss, gradient = run_on(x, labels, "cross_entropy:y", **options)
    assert loss == pytest.approx(-(weight * target * log_softmax(x, -1)).sum(), rel=1e-6)
    assert relative_error(gradient, weight * (np.exp(log_softmax(x, -1)) - target)) < 1e-6


def test_a_batch_of_ignored_labels_is_no_overflow():
    loss, gradient = run_on(np.ones((2, 3)), np.full(2, -100), "cross_entropy:y")
    assert loss == 0
    assert not gradient.any()


def test_a_loss_of_one_element_becomes_a_scalar():
    model = parse("g (float[4] x) => (float[1] cost) { y = Mul(x, w) cost = ReduceSum(y) }")
    run = Run(compile_step(with_weights(model, w=(4,)), loss="cost", init_loss_scaling=4))
    run.step({"x": np.arange(4, dtype=np.float32)})
    assert run.outputs["cost"].shape == ()
    np.testing.assert_array_equal(run.gradients()["w"], np.arange(4))


def test_probabilities_in_place_of_logits_warn():
    with pytest.warns(ampc.AmpcWarning, match="expects logits"):
        compile_step(samples.conv(), loss="cross_entropy:probabilities", level="O0")


@pytest.mark.parametrize(
    "options", [{"level": "O1"}, {"level": "O2"}, {"level": "O2", "dtype": "bfloat16"}], ids=str
)
@pytest.mark.parametrize("name", samples.FORWARD)
def test_the_sample_models_train(name, options):
    model = samples.BUILDERS[name]()
    step = compile_step(model, optim.AdamW(0.03), loss=samples.LOSSES[name], **options)
    trainer, feeds = ampc.Trainer(step, device="cpu"), samples.labelled_feeds(name, batch=2)
    losses = [trainer.step(feeds).loss for _ in range(60)]
    assert np.mean(losses[-5:]) < 0.7 * losses[0]
    assert set(step.manifest.parameters) == {w.name for w in model.graph.initializer if w.dims}


def test_calibration_keeps_an_overflowing_forward_pass_trainable():
    model = parse("""g (float[n, 4] x) => (float[n, 3] y) <float small = {0.00001}> {
        large = MatMul(x, w)
        h = Mul(large, small)
        y = MatMul(h, v)
    }""")
    model = with_weights(model, w=np.full((4, 4), 300), v=(4, 3))
    feeds = {"x": np.full((2, 4), 300, np.float32), "labels": np.array([0, 2])}
    options = {"loss": "cross_entropy:y", "init_loss_scaling": 1}
    assert Run(compile_step(model, **options)).step(feeds)
    assert not Run(compile_step(model, data=[feeds], **options)).step(feeds)
