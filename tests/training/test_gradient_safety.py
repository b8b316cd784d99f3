"""A step that is finite at O0 trains in 16 bits, and says how far off its gradient is."""

import warnings

import numpy as np
import onnx
import pytest

import ampc
from ampc.passes import check_gradients
from tests.helpers import parse, relative_error
from tests.training.compiling import compile_step

NUMBERS = """<float one = {1}, float third = {0.3}, float tiny = {1e-12},
    float low = {-0.9999999}, float high = {0.9999999}, float gain = {4}, int64[1] last = {-1}>"""
POWER = "a = Mul(re, re) b = Mul(im, im) p = Add(a, b)"
SLOPES = {
    "root": f"{POWER} m = Sqrt(p)",
    "logarithm": f"{POWER} m = Log(p)",
    "compression": f"{POWER} m = Pow(p, third)",
    "phase": f"{POWER} r = Sqrt(p) m = Div(re, r)",
    "filter bank": f"{POWER} f = MatMul(p, bank) g = Add(f, tiny) m = Log(g)",
    "angle": "c = Mul(re, gain) d = Clip(c, low, high) m = Acos(d)",
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model_of(body):
    text = f"re = MatMul(x, wr) im = MatMul(x, wi) {body} y = MatMul(m, head)"
    model = parse(f"g (float[n,32] x) => (float[n,2] y) {NUMBERS} {{ {text} }}")
    weights = {"wr": normal(32, 16) / 5, "wi": normal(32, 16, seed=1) / 5, "head": normal(16, 2)}
    weights |= {"bank": np.abs(normal(16, 16)) / 16} if "bank" in body else {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in weights.items())
    return model


def batch_of(quiet=1.0, rows=16):
    x = normal(rows, 32)
    x[:2] *= quiet
    return {"x": x, "labels": normal(rows, 2)}


def compiled(model, tolerance=None, level="O1", **options):
    amp = ampc.decorate(ampc.optim.SGD(0.0), level=level)
    trained = ["wr", "head"]
    return amp.minimize(model, "mse:y", train=trained, tolerance=tolerance, device="cpu", **options)


def true_error(model, step, batch):
    """Once the loss scale has settled."""
    trainer = ampc.Trainer(step, "cpu")
    if all(trainer.step(batch).found_inf for _ in range(18)):
        return np.inf
    exact = ampc.Trainer(compiled(model, level="O0"), "cpu").gradients(batch)
    return relative_error(trainer.gradients(batch), exact)


@pytest.mark.parametrize("name", SLOPES)
def test_a_steep_slope_is_safe_without_running_the_model(name):
    model = model_of(SLOPES[name])
    step = compiled(model, level="O2", probe=False)
    assert step.report.gradient is None
    assert true_error(model, step, batch_of(quiet=1e-3 if "Log" in SLOPES[name] else 1e-4)) < 0.1


def test_a_floor_under_the_operand_needs_no_rule():
    step = compiled(model_of(f"{POWER} q = Add(p, one) m = Sqrt(q)"), level="O2", probe=False)
    assert "slope" not in step.report.fp32_causes


@pytest.mark.slow
def test_what_no_loss_scale_saves_is_found_by_running():
    """The products themselves round to zero, which no rule can know."""
    model, batch = model_of(SLOPES["root"]), batch_of(quiet=1e-9)
    assert true_error(model, compiled(model, probe=False), batch) == np.inf
    for data in (batch, iter([batch]), {"x": batch["x"]}):
        step = compiled(model, data=data)
        assert "gradient" in step.report.fp32_causes
        assert step.report.low_share > 0
    assert "random labels" in step.report.gradient.inputs
    assert true_error(model, step, batch) < 0.1


def test_an_ordinary_step_is_measured_and_left_as_it_is(monkeypatch):
    model, batch = model_of("m = Tanh(re)"), batch_of()
    plain, step = compiled(model, probe=False), compiled(model, data=batch)
    assert step.report.nodes == plain.report.nodes
    assert step.report.gradient.error == pytest.approx(true_error(model, step, batch), rel=0.05)
    assert "against O0" in str(step.report)
    assert compiled(model).report.gradient.inputs == "synthetic inputs"
    monkeypatch.setattr(check_gradients, "_ACTIVATIONS", 200)
    assert compiled(model, data=batch).report.gradient.inputs == "rows of your data"


def test_large_gradients_are_estimated(monkeypatch):
    model = parse(
        "g (float[n,8] x) => (float[n,2] y) {h = MatMul(x, v) t = Tanh(h) y = MatMul(t, w)}"
    )
    weights = {"v": normal(8, 512) / 3, "w": normal(512, 2) / 20}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in weights.items())
    exact = compile_step(model, loss="mse:y", probe=True).report.gradient
    monkeypatch.setattr(check_gradients, "_EXACT_GRADIENTS", 4096)
    rough = compile_step(model, loss="mse:y", probe=True).report.gradient
    assert (exact.estimated, rough.estimated) == (False, True)
    assert rough.error == pytest.approx(exact.error, rel=0.4)


def test_a_gradient_that_is_not_finite_in_fp32_is_named_as_such():
    model = model_of(SLOPES["root"])
    with pytest.warns(ampc.AmpcWarning, match="not finite even in fp32"):
        report = compiled(model, data=batch_of(quiet=0)).report
    assert (report.gradient.error, report.passed) == (None, True)
    with warnings.catch_warnings(action="ignore"):
        assert not compiled(model, 0.1, data=batch_of(quiet=0)).report.passed


@pytest.mark.slow
def test_a_tolerance_is_met_or_the_command_fails(cli, tmp_path):
    model, batch = model_of("m = Tanh(re)"), batch_of()
    tolerance = compiled(model, data=batch).report.gradient.error / 2
    step = compiled(model, tolerance, data=batch)
    assert step.report.passed
    assert "tolerance" in step.report.fp32_causes
    assert true_error(model, step, batch) <= tolerance
    onnx.save(model, path := tmp_path / "model.onnx")
    command = ["compile", path, "-o", tmp_path / "step.onnx", "--loss=mse:y", "--tolerance=1e-6"]
    assert cli(*command, "--json").json["gradient"]["error"] <= 1e-6
    forced = cli(*command, "--low=MatMul")
    assert forced.status == 1
    assert "ABOVE the tolerance of 1e-06" in forced.stdout
    assert cli(*command, "--no-probe").status == 2
