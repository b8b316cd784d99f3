"""Changing the backward pass: stop_gradient, and callbacks on the gradients."""

import numpy as np
import pytest
from scipy.special import erf, expit

import ampc
from tests.helpers import parse, relative_error
from tests.training.compiling import with_weights

X = np.random.default_rng(0).standard_normal((5, 4))
BATCH = {"x": X, "labels": np.zeros((5, 4))}


def model_of(body):
    text = f"""g (float[n, 4] x) => (float[n, 4] y)
        <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
        {{ h = MatMul(x, w) {body} }}"""
    return with_weights(parse(text), w=(4, 4), v=(4, 4))


def trainer_of(body, level="O0", scale=8, **options):
    amp = ampc.decorate(ampc.optim.SGD(0.1), level=level, init_loss_scaling=scale)
    return ampc.Trainer(amp.minimize(model_of(body), "mse:y", probe=False, **options), device="cpu")


def gate(h):
    return (1 + erf(h / 2**0.5)) / 2


@pytest.mark.parametrize(
    ("body", "level", "value", "slope"),
    [
        ("s = Sigmoid(h) y = Mul(h, s)", "O0", lambda h: h * expit(h), expit),
        ("r = Round(h) s = Sub(r, h) y = Add(h, s)", "O0", np.round, np.ones_like),
        (
            "d = Div(h, root) s = Erf(d) a = Add(s, one) m = Mul(h, a) y = Mul(m, half)",
            "O1",
            lambda h: h * gate(h),
            gate,
        ),
    ],
    ids=["a gate", "straight through", "inside what would be fused"],
)
def test_a_stopped_tensor_is_a_constant_to_the_backward_pass(body, level, value, slope):
    trainer = trainer_of(body, level, stop_gradient=["s"])
    h = X @ trainer.parameters()["w"]
    expected = X.T @ (2 * value(h) * slope(h)) / h.size
    assert relative_error(trainer.gradients(BATCH)["w"], expected) < (
        1e-6 if level == "O0" else 5e-3
    )


TEACHER = '["teacher/fc"] t = MatMul(x, v) ["teacher/act"] u = Tanh(t) y = Sub(h, u)'


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("glob", ["teacher/*", "u", "v"])
def test_what_lies_behind_a_stop_is_frozen(glob):
    assert list(trainer_of(TEACHER, stop_gradient=[glob]).parameters()) == ["w"]


@pytest.mark.parametrize(("glob", "message"), [("y", "every parameter"), ("nil", "matches no")])
def test_a_stop_that_cannot_be_meant_is_refused(glob, message):
    with pytest.raises(ampc.AmpcError, match=message):
        trainer_of(TEACHER, stop_gradient=[glob])


def clip(name, gradient):
    return gradient.builder.Clip(gradient, -0.1, 0.1) if name == "w" else None


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_callbacks_see_and_replace_unscaled_gradients(level):
    seen = []
    callbacks = [clip, lambda name, gradient: seen.append(name), lambda _, gradient: gradient * 2]
    plain = trainer_of(TEACHER, level).gradients(BATCH)
    changed = trainer_of(TEACHER, level, callbacks=callbacks).gradients(BATCH)
    assert sorted(seen) == ["v", "w"]
    assert relative_error(changed["w"], 2 * plain["w"].clip(-0.1, 0.1)) < 2e-3
    assert relative_error(changed["v"], 2 * plain["v"]) < 2e-3


def test_a_callback_that_clips_does_not_hide_an_overflow():
    trainer = trainer_of("y = Relu(h)", "O1", 2**20, callbacks=clip)
    assert trainer.step({"x": np.full((5, 4), 9.0), "labels": np.zeros((5, 4))}).found_inf


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda name, gradient: gradient.builder.ReduceSum(gradient), "whose gradient is"),
        (lambda name, gradient: 0.0, "must return None or a tensor"),
        (lambda gradient: gradient, "failed on 'w': TypeError"),
    ],
)
def test_a_faulty_callback_is_named(callback, message):
    with pytest.raises(ampc.AmpcError, match=message):
        trainer_of("y = Relu(h)", callbacks=[callback])


def test_apply_optimize_finishes_what_backward_began():
    amp, model = ampc.decorate("sgd", level="O0"), model_of(TEACHER)
    step = amp.apply_optimize(amp.backward(model, "mse:y", callbacks=[clip]))
    assert step.manifest == amp.minimize(model, "mse:y", callbacks=[clip]).manifest
