"""Each node's share of the error, and the search that goes by it."""

import json

import numpy as np
import onnx
import pytest

import ampc
from ampc.api.convert import conversion_pipeline
from ampc.api.result import execute
from ampc.autodiff.table import RULES
from ampc.passes import facts
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.emulate import DITHER, emulated
from ampc.runtime.runner import Runner
from ampc.runtime.sensitivity import Sensitivity
from tests.conversion.judging import (
    convert,
    decisions,
    judged_error,
    lowered,
    normal,
    run_fp32,
    with_weights,
)
from tests.conversion.test_tolerance import with_a_cancellation
from tests.helpers import parse


def estimated_over_measured(model, feeds, **options):
    """For the plan that no search has changed. Also the op types that it was made for."""
    found = []

    def observe(name, context):
        if name == "place":
            baseline, plan = context.get(facts.BASELINE), context.get(facts.PLAN)
            estimate = Sensitivity(baseline, lambda _: None)(plan, [[]])
            found.append(estimate.error(plan))

    pipeline = conversion_pipeline(data=feeds, tolerance=10, device="cpu", **options)
    report = execute(pipeline, model, observe=observe).report
    return found[0] / report.error, report.ops


def on_rows(body, **weights):
    return with_weights(
        parse(f"g (float[B, S, 64] x) => (float[B, S, ?] y) {{ {body} }}"), **weights
    )


BLOCK = """a = MatMul(x, w) b = Add(a, bias) c = Gelu(b) d = MatMul(c, v) e = Add(d, x)
    n = LayerNormalization(e, gain, bias) y = MatMul(n, w)"""


@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"target": "webgpu"}], ids=str
)
def test_the_estimate_is_the_measured_error_through_fused_ops(options):
    model = on_rows(BLOCK, w=(64, 64), v=(64, 64), bias=normal(64), gain=1 + normal(64) / 9)
    model.opset_import[0].version = 20
    ratio, ops = estimated_over_measured(model, {"x": normal(2, 32, 64)}, **options)
    assert ratio == pytest.approx(1, abs=0.2)
    if options == {"dtype": "float16"}:
        assert {"com.microsoft.BiasGelu", "com.microsoft.SkipLayerNormalization"} <= set(ops)


def test_the_estimate_is_the_measured_error_through_fused_attention():
    heads = " ".join(
        f"{n}1 = MatMul(x, w{n}) {n}2 = Reshape({n}1, split) {n} = Transpose<perm = {order}>({n}2)"
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    body = f"""{heads} s = MatMul(q, k) t = Mul(s, scale) p = Softmax(t) o = MatMul(p, v)
        back = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(back, join)"""
    weights = dict.fromkeys(("wq", "wk", "wv"), (64, 64))
    model = on_rows(body, **weights, split=[0, 0, 4, 16], join=[0, 0, 64], scale=0.25)
    ratio, ops = estimated_over_measured(model, {"x": normal(2, 32, 64)})
    assert "Softmax" not in ops
    assert ratio == pytest.approx(1, abs=0.2)


def test_numbers_that_are_only_handed_on_are_rounded_once():
    steps = " ".join(f"m{i} = Mul(t{i}, mask) t{i + 1} = Neg(m{i})" for i in range(8))
    body = f"""big = Greater(x, low) mask = Cast<to = 1>(big)
        t0 = MatMul(x, w) {steps} y = MatMul(t8, w)"""
    model = on_rows(body, w=(64, 64), low=np.array(-2.0))
    ratio, ops = estimated_over_measured(
        model, {"x": normal(2, 32, 64)}, op_lists=ampc.OpLists(low=["Mul"])
    )
    assert ops["Mul"] == {"float16": 8}
    assert ratio == pytest.approx(1, abs=0.2)


def test_equal_numbers_have_equal_errors_which_a_mean_does_not_cancel():
    model = on_rows("a = MatMul(x, w) y = ReduceMean<axes = [1]>(a)", w=np.eye(64))
    model.opset_import[0].version = 17
    model.graph.output[0].type.tensor_type.shape.dim[1].Clear()
    flat = {"x": np.repeat(normal(1, 1, 64), 256, axis=1)}
    assert 0.6 < estimated_over_measured(model, flat)[0] < 1.6


def test_another_draw_of_the_rounding_leaves_exact_numbers_alone():
    model = load_normalized(parse("g (float16[2] x) => (float16[2] y) { y = Div(x, x) }"))
    runner = Runner(emulated(model, emulating().target, dithered=True), emulating(), prepared=True)
    feeds = {"x": np.float32([3, 7]), DITHER: np.array(0.93, np.float32)}
    assert runner.run(feeds)["y"].tolist() == [1, 1]


def rotations(count, last=""):
    """Each product adds the same error. ``last`` goes from t{count} to y."""
    lines = " ".join(f"[n{i}] t{i + 1} = MatMul(t{i}, w{i})" for i in range(count))
    last = last or f"y = Identity(t{count})"
    model = parse(f"g (float[N, 16] t0) => (float[?, ?] y) {{ {lines} {last} }}")
    turns = {f"w{i}": np.linalg.qr(normal(16, 16, seed=i))[0] for i in range(count)}
    return with_weights(model, **turns), {"t0": normal(32, 16, seed=999)}


def test_a_deep_chain_keeps_as_many_as_fit_after_a_trial_or_two():
    model, feeds = rotations(100)
    result = convert(model, data=feeds, tolerance=2e-3)
    assert 8 <= result.report.ops["MatMul"]["float16"] <= 25
    assert result.report.search.trials <= 2
    other = {"t0": normal(32, 16, seed=1000)}
    assert judged_error(result.model, other, run_fp32(model, other)) < 2e-3


@pytest.mark.parametrize(
    ("lift", "used", "returned"), [(12, 0.55, {"y"}), (0, 0.68, set())], ids=["cheap", "dear"]
)
def test_a_fair_margin_is_widened_only_where_that_is_nearly_free(lift, used, returned):
    """The last product is a small part of the work, and cancels what was added before it."""
    text = """g (float[64, 256] x) => (float[64, 2] y) {
        a = MatMul(x, w) b = MatMul(a, w) lifted = Add(b, lift) y = MatMul(lifted, v) }"""
    head = normal(256, 2) - normal(256, 2).mean(axis=0)
    model = with_weights(parse(text), w=(256, 256), v=head, lift=np.array(float(lift)))
    feeds = {"x": normal(64, 256, seed=2)}
    tolerance = convert(model, data=feeds, tolerance=1).report.error / used
    result = convert(model, data=feeds, tolerance=tolerance)
    assert {"a", "b", "y"} - lowered(result) == returned
    assert result.report.search.gradients


@pytest.mark.slow
def test_halving_takes_over_where_there_is_no_gradient(monkeypatch):
    monkeypatch.delitem(RULES, "Tanh")
    model, feeds = rotations(24, "y = Tanh(t24)")
    report = convert(model, data=feeds, tolerance=1.5e-3).report
    assert report.passed
    assert 2 <= report.ops["MatMul"]["float16"] < 24
    assert (report.search.shares, report.search.gradients) == ({}, 0)
    assert "by halving, since cannot differentiate the Tanh" in str(report)


def test_halving_takes_over_where_the_gradient_misses_the_error():
    """Floor's gradient is zero, so the estimate sees only the last product."""
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        a = MatMul(x, exact) steps = Floor(a) b = MatMul(x, w) y = Add(b, steps) }"""
    model = with_weights(parse(text), exact=np.eye(8), w=(8, 8))
    feeds = {"x": np.full((4, 8), 0.9999, np.float32)}
    result = convert(model, data=feeds, op_lists=ampc.OpLists(gray=["Floor"]))
    assert result.report.passed
    assert "b" in lowered(result)
    assert decisions(result)["a"] == ("float32", "tolerance")
    assert result.report.search.shares and result.report.search.trials > 2


def test_a_fault_in_the_gradient_does_not_stop_a_conversion(monkeypatch):
    monkeypatch.setattr("ampc.runtime.meters.backpropagate", lambda *_: {}["lost"])
    model, feeds = rotations(1)
    report = convert(model, data=feeds, tolerance=1e-5).report
    assert report.passed
    assert report.search.no_gradient == "the gradient failed (KeyError: 'lost')"


def test_a_smooth_metric_is_searched_by_the_gradient():
    def squared_error(reference, outputs, feeds):
        return float(np.mean((reference["y"] - outputs["y"]) ** 2))

    model, feeds = rotations(60)
    report = convert(model, data=feeds, metric=squared_error, tolerance=2e-6).report
    assert report.passed
    assert report.ops["MatMul"]["float16"] >= 6
    assert report.search.trials <= 4


def test_an_ignored_output_has_no_share():
    text = """g (float[N, 16] x) => (float[N, 16] y, float[N, 16] z) {
        [wanted] y = MatMul(x, w) [other] z = MatMul(x, v) }"""
    model, feeds = with_weights(parse(text), w=(16, 16), v=(16, 16)), {"x": normal(8, 16)}
    result = convert(model, data=feeds, tolerance=1e-5, ignore_outputs=["z"])
    assert result.report.search.shares == {"wanted": pytest.approx(1)}
    assert lowered(result) == {"z"}


@pytest.mark.parametrize("most", [0, 1, 3])
def test_max_trials_bounds_halving_and_the_result_still_holds(most, monkeypatch):
    monkeypatch.delitem(RULES, "Tanh")
    model, feeds = rotations(24, "y = Tanh(t24)")
    report = convert(model, data=feeds, tolerance=1.5e-3, max_trials=most).report
    assert (report.passed, report.search.cut_short, report.search.trials) == (True, True, most)
    assert report.check.runs == most + 2
    assert "--max-trials" in report.warnings[0]


def test_with_no_trials_a_plan_that_passes_narrowly_is_kept():
    model, feeds = rotations(8)
    tolerance = convert(model, data=feeds).report.error / 0.9
    assert convert(model, data=feeds, tolerance=tolerance, max_trials=0).report.low_share == 1


@pytest.mark.parametrize("bad", [-1, 1.5, "few", True])
def test_max_trials_is_a_count(bad):
    with pytest.raises(ampc.AmpcError, match="max_trials must be a whole number"):
        ampc.convert(rotations(1)[0], max_trials=bad)


def test_shares_are_in_every_view_and_max_trials_in_every_form(cli, tmp_path):
    model, feeds = with_a_cancellation(8, place=5)
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    path, data = tmp_path / "m.onnx", tmp_path / "d.npz"
    onnx.save(model, path)
    np.savez(data, **feeds)
    result = convert(model, data=feeds, max_trials=1)
    assert decisions(result)["close"] == ("float32", "tolerance")
    assert "1 trial and 2 gradients\nshares    of the error before it: " in str(result.report)

    flags = ["--data", data, "--max-trials", "1"]
    search = cli("convert", path, "-o", tmp_path / "out.onnx", *flags, "--json").json["search"]
    assert next(iter(search["shares"])) == "to_close"
    assert search["shares"]["to_close"] > 0.99
    assert sum(search["shares"].values()) == pytest.approx(1)
    assert "share of the error" in cli("explain", path, *flags).stdout
    assert "is 100.0%" in cli("explain", path, *flags, "--node", "to_close").stdout

    printed = cli("convert", path, "--data", data, "--max-trials", "0", "--print-pipeline").stdout
    (tmp_path / "p.toml").write_text(printed)
    (tmp_path / "s.toml").write_text(
        '[[models]]\nmodel = "m.onnx"\ndata = "d.npz"\nmax_trials = 0\n'
        '[[models]]\nname = "piped"\nmodel = "m.onnx"\npipeline = "p.toml"\n'
    )
    assert cli("regress", tmp_path / "s.toml", "--update").status == 0
    recorded = json.loads((tmp_path / "s.baseline.json").read_text())["models"]
    assert recorded["m"]["ops"]["MatMul"] == recorded["piped"]["ops"]["MatMul"] == {"float32": 8}
