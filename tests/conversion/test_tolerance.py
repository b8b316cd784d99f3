"""Calibration, the probe, and returning to fp32 what keeps the error too large."""

import math

import numpy as np
import pytest

import ampc
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.trace import Tracer
from tests.conversion.judging import (
    convert,
    decisions,
    judged_error,
    lowered,
    normal,
    run_fp32,
    with_weights,
)
from tests.helpers import parse

TWO_PRODUCTS = (
    "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
)


def two_products():
    return with_weights(parse(TWO_PRODUCTS), w=np.eye(8))


def test_a_range_seen_in_any_batch_of_a_generator_counts():
    batches = ({"x": np.full((2, 8), 1e5 if index == 17 else 1.0)} for index in range(30))
    result = convert(two_products(), data=batches)
    assert decisions(result)["a"] == ("float32", "overflow")
    assert "y" in lowered(result)
    assert (result.report.check.batches, result.report.check.synthetic) == (30, False)


@pytest.mark.parametrize(("headroom", "precision"), [(None, "float32"), (2, "float16")])
def test_headroom_can_be_set(headroom, precision):
    result = convert(two_products(), data={"x": np.full((2, 8), 2e4)}, headroom=headroom)
    assert decisions(result)["a"][0] == precision
    assert f"factor of {headroom or 4} of overflow" in str(result.report)


def test_values_that_underflow_stay_fp32():
    result = convert(two_products(), data={"x": normal(2, 8) * 1e-7})
    assert result.report.fp32_causes == {"underflow": 3}


def test_ranges_are_taken_inside_subgraphs():
    text = """g (float[2] x, int64 n, bool c) => (float[2] y) <float k = {-10}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] next) {
            on = Identity(go)
            next = If(c) <then_branch = t () => (float[2] up) { up = Mul(v, k) },
                          else_branch = e () => (float[2] same) { same = Identity(v) }> }> }"""
    tracer = Tracer(load_normalized(parse(text)), emulating())
    feeds = {"x": np.array([1, 2], np.float32), "n": np.array(3), "c": np.array(True)}
    assert tracer.run(feeds).peaks == {"x": 2, "v": 200, "up": 2000, "next": 2000, "y": 2000}
    assert tracer.run(feeds | {"n": np.array(0)}).peaks == {"x": 2, "y": 2}
    assert tracer.run(feeds | {"n": np.array(40)}).non_finite >= {"up", "y"}


def test_without_data_the_check_is_called_synthetic_and_without_a_probe_nothing_runs(monkeypatch):
    assert "synthetic" in str(convert(two_products()).report)
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    assert "unchecked" in str(convert(two_products(), probe=False).report)


def test_a_model_that_no_made_up_input_fits_is_converted_with_a_warning():
    text = """g (float[N] x) => (float[7, 7] y) <int64[2] shape = {7, 7}> {
        twice = Concat<axis = 0>(x, x) m = Reshape(twice, shape) y = MatMul(m, m) }"""
    with pytest.warns(ampc.AmpcWarning, match="unchecked"):
        assert ampc.convert(parse(text)).report.low_share == 1


def with_a_cancellation(length, place):
    """A chain of exact products, one of which takes a small difference of its inputs."""
    fragile = np.eye(8)
    fragile[:, 0] = [900, -900, 0, 0, 0, 0, 0, 0]
    lines = [
        f"t{i + 1} = MatMul(t{i}, {'fragile' if i == place else 'exact'})" for i in range(length)
    ]
    lines.insert(place, f"close = Add(t{place}, y0)")
    lines[place + 1] = lines[place + 1].replace(f"(t{place},", "(close,")
    text = f"g (float[4, 8] t0, float[4, 8] y0) => (float[4, 8] t{length}) {{ {' '.join(lines)} }}"
    feeds = {"t0": np.ones((4, 8), np.float32), "y0": normal(4, 8) / 2000}
    return with_weights(parse(text), exact=np.eye(8), fragile=fragile), feeds


@pytest.mark.parametrize("length", [8, 128])
def test_only_the_culprits_return_to_fp32_in_logarithmic_runs(length):
    model, feeds = with_a_cancellation(length, place=5)
    result = convert(model, data=feeds)
    assert result.report.error < 1e-2
    assert judged_error(result.model, feeds, run_fp32(model, feeds)) < 1e-2
    assert {name for name, (kind, _) in decisions(result).items() if kind == "float32"} == {
        "close",
        "t6",
    }
    assert result.report.check.runs <= 2 * math.log2(length) + 6


def rotations_and_a_squeeze(squeeze):
    """Forty products that add equal errors, then two whose error grows with the squeeze."""
    turns = [np.linalg.qr(normal(64, 64, seed=seed))[0] for seed in range(41)]
    squeezing = turns[0] * np.repeat([1, 1 / squeeze], 32) @ turns[0].T
    weights = [*turns[1:], squeezing, np.linalg.inv(squeezing)]
    lines = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(42))
    model = parse(f"g (float[64, 64] t0) => (float[64, 64] t42) {{ {lines} }}")
    return with_weights(model, **{f"w{i}": w for i, w in enumerate(weights)})


@pytest.mark.parametrize(
    ("squeeze", "returned", "most_used"),
    [(40, {"t41", "t42"}, 0.6), (9, {"t41", "t42"}, 0.8), (1, set(), 0.91)],
    ids=["wide", "narrow", "too dear"],
)
def test_a_result_that_only_just_passes_gets_the_margin_that_is_cheap(squeeze, returned, most_used):
    model, feeds = rotations_and_a_squeeze(squeeze), {"t0": normal(64, 64, seed=99)}
    tolerance = convert(model, data=feeds, tolerance=1).report.error / 0.9
    result = convert(model, data=feeds, tolerance=tolerance)
    assert {name for name, (_, why) in decisions(result).items() if why == "tolerance"} == returned
    assert result.report.error <= most_used * tolerance
    assert judged_error(result.model, feeds, run_fp32(model, feeds)) <= tolerance


def test_the_search_shows_progress_and_a_failure_exits_with_one(cli, tmp_path):
    model, feeds = with_a_cancellation(8, place=5)
    path, data = tmp_path / "model.onnx", tmp_path / "feeds.npz"
    path.write_bytes(model.SerializeToString())
    np.savez(data, **feeds)
    mended = cli("convert", path, "-o", tmp_path / "a.onnx", "--data", data)
    assert mended.status == 0
    assert "run 2: error" in mended.stderr
    forced = cli("convert", path, "-o", tmp_path / "b.onnx", "--data", data, "--low", "MatMul")
    assert forced.status == 1
    assert "ABOVE the tolerance" in forced.stdout


def test_integers_must_match():
    text = "g (float[1, 2] x) => (int64[1, 1] y) { s = MatMul(x, w) y = ArgMax<axis = 1>(s) }"
    model = with_weights(parse(text), w=np.eye(2))
    assert lowered(convert(model, data={"x": np.array([[1, 1.5]])})) == {"s"}
    assert lowered(convert(model, data={"x": np.array([[1, 1.0001]])})) == set()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_random_ops_draw_the_same_noise_on_both_sides(dtype):
    text = """g (float[1, 2, 6, 6] x) => (float[1, 2, 4, 4] y) {
        noise = RandomNormalLike(x) a = Add(x, noise) c = Conv(a, w) y = Identity(c) }"""
    model = with_weights(parse(text), w=(2, 2, 3, 3))
    result = convert(model, dtype, data=[{"x": normal(1, 2, 6, 6, seed=s)} for s in range(3)])
    assert (result.report.low_share, result.report.check.runs) == (1, 1)
    assert 0 < result.report.error < 1e-2
