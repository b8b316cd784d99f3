"""What calibration's inputs do not show: other branches, lengths, rows and magnitudes, and NaN."""

import json

import numpy as np
import pytest

import ampc
from tests.conversion.judging import (
    TOLERANCE,
    convert,
    decisions,
    judged_error,
    lowered,
    normal,
    run_fp32,
    run_rounded,
    with_weights,
    worst_error,
)
from tests.helpers import CASES, parse


def error_on(result, model, **feeds):
    return judged_error(result.model, feeds, run_fp32(model, feeds))


def branching(declared, condition):
    """Its second branch overflows between two products."""
    model = parse(f"""g (float[b, 16] x {declared}) => (float[b, 16] y)
        <int64 rate = {{16000}}, float zero = {{0}}, float far = {{1e4}}> {{ {condition}
        y = If(c) <then_branch = t () => (float[b, 16] a) {{ a = MatMul(x, w) }},
        else_branch = e () => (float[b, 16] d) {{ first = MatMul(x, w) h = MatMul(first, big)
            k = MatMul(h, big) d = MatMul(k, small) }}> }}""")
    return with_weights(model, w=(16, 16), big=normal(16, 16) * 80, small=normal(16, 16) * 1e-3)


X = np.abs(normal(8, 16))
LONG = np.tile(X, (128, 1))
SWITCHES = {
    "flag": (", bool c", "", {"c": np.array(True)}, {"c": np.array(False)}),
    "number": (", int64 n", "c = Equal(n, rate)", {"n": np.array(16000)}, {"n": np.array(8000)}),
    "size": ("", "n = Size(x) c = Less(n, rate)", {"x": np.tile(X, (64, 1))}, {"x": LONG}),
    "values": ("", "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)", {}, {"x": -X}),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_branch_that_the_data_missed_is_run_on_made_up_inputs(name):
    declared, condition, taken, other = SWITCHES[name]
    model = branching(declared, condition)
    result = convert(model, data={"x": X} | taken)
    assert error_on(result, model, **({"x": X} | other)) < 1e-2
    assert {"a", "first"} <= lowered(result)
    check = result.report.check
    assert (check.batches, check.coverage.made_up_batches, check.coverage.unrun) == (1, 1, ())
    assert "1 more synthetic batch" in str(result.report)


def test_branch_for_another_rate_is_run_on_another_length():
    model = parse("""g (float[1, t] x, int64 rate) => (float[1, 4] y) <int64 high = {16000}> {
        c = Equal(rate, high)
        y = If(c) <then_branch = t () => (float[1, 4] a) { a = MatMul(x, wide) },
        else_branch = e () => (float[1, 4] b) { b = MatMul(x, narrow) }> }""")
    with_weights(model, wide=(64, 4), narrow=(32, 4))
    result = convert(model, data={"x": normal(1, 64), "rate": np.array(16000)})
    assert {"a", "b"} <= lowered(result)


def test_branch_that_nothing_reaches_stays_fp32_and_is_named():
    model = branching("", "s = ReduceMax<keepdims = 0>(x) c = Less(s, far)")
    result = convert(model, data={"x": X})
    assert {decisions(result)[name][0] for name in ("first", "h", "k", "d")} == {"float32"}
    assert decisions(result)["h"][1] == "unrun"
    assert "a" in lowered(result)
    assert any("4 nodes never ran and are kept in fp32" in w for w in result.report.warnings)
    assert "covered   2 of 6 nodes" in str(result.report)


def test_product_that_only_saw_empty_tensors_stays_fp32():
    model = parse(
        """g (float[b, 16] x) => (float[b, 16] h, float[n, 16] y) <float far = {1e3}> {
        h = MatMul(x, w) s = ReduceMax<axes = [1], keepdims = 0>(h) found = Greater(s, far)
        rows = Compress<axis = 0>(h, found) y = MatMul(rows, w) }""",
        opset=17,
    )
    result = convert(with_weights(model, w=(16, 16)), data={"x": X})
    assert decisions(result)["y"] == ("float32", "unrun")


def test_check_runs_only_the_data_and_says_what_it_left_out():
    model = branching(", bool c", "")
    found = ampc.check(model, model, {"x": X, "c": np.array(True)}).to_dict()["coverage"]
    assert (found["nodes"], len(found["unrun"]), found["made_up_batches"]) == (5, 4, 0)
    seen = json.loads(json.dumps(found, allow_nan=False))["inputs"]["x"]
    assert seen == {"least": X.min(), "greatest": X.max(), "shape": [8, 16]}


ANGLES = {
    "product": "a = MatMul(u, rates)",
    "einsum": 'a = Einsum<equation = "bsi,ij->bsj">(u, rates)',
    "elementwise": "a = Mul(u, rates)",
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("spelling", ANGLES)
@pytest.mark.parametrize("has_data", [False, True])
def test_rotary_angles_hold_at_positions_far_beyond_those_seen(spelling, dtype, has_data):
    model = parse(f"""g (float[b, s, 4] x, int64[b, s] at) => (float[b, s, 4] y)
        <int64[1] last = {{2}}> {{ f = Cast<to = 1>(at) u = Unsqueeze(f, last) {ANGLES[spelling]}
        c = Cos(a) q = MatMul(x, w) k = Mul(q, c) y = MatMul(k, w) }}""")
    with_weights(model, w=(4, 4), rates=np.array([[1, 0.1, 0.01, 0.001]]))
    short = {"x": normal(1, 3, 4), "at": np.arange(3)[None]}
    result = convert(model, dtype, data=short if has_data else None)
    error = error_on(result, model, x=normal(1, 64, 4), at=np.arange(30000, 30064)[None])
    assert error < TOLERANCE[dtype]
    assert {"q", "y"} <= lowered(result)


def test_time_that_is_fed_as_a_float_holds_beyond_the_data():
    model = parse("""g (float[s, 4] x, float[s, 1] t) => (float[s, 4] y) {
        a = MatMul(t, rates) c = Cos(a) q = MatMul(x, w) k = Mul(q, c) y = MatMul(k, w) }""")
    with_weights(model, w=(4, 4), rates=np.array([[1, 0.1, 0.01, 0.001]]))
    x, t = normal(8, 4), np.arange(8, dtype=np.float32)[:, None]
    assert error_on(convert(model, data={"x": x, "t": t}), model, x=x, t=t + 5000) < 1e-2


def test_bias_that_grows_with_the_position_is_added_in_fp32():
    model = parse("""g (float[1, 8] q, float[8, s] k, float[s, 8] v, int64[1, s] mask)
        => (float[1, 8] y) <int64 along = {1}, float slope = {0.7}> {
        at = CumSum(mask, along) f = Cast<to = 1>(at) bias = Mul(f, slope) raw = MatMul(q, k)
        scores = Add(raw, bias) p = Softmax(scores) y = MatMul(p, v) }""")
    result = convert(model, placement="follow", level="O2")
    assert decisions(result)["scores"] == ("float32", "length")
    long = {"q": normal(1, 8), "k": normal(8, 6000) / 3, "v": normal(6000, 8, seed=2)}
    assert error_on(result, model, **long, mask=np.ones((1, 6000), np.int64)) < 1e-2
    assert {"raw", "y"} <= lowered(result)


LONG_SUMS = {
    "gram": "t = Transpose(r) s = MatMul(t, r)",
    "einsum": 's = Einsum<equation = "ni,nj->ij">(r, r)',
    "pooled": "p = ReduceSum(r, first) s = MatMul(p, w)",
    "running": "p = CumSum(r, start) s = MatMul(p, w)",
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_sum_along_a_dynamic_axis_holds_when_that_is_long(name):
    model = parse(f"""g (float[n, 4] x) => (float[?, 4] y)
        <int64[1] first = {{0}}, int64 start = {{0}}, float[4] ones = {{1, 1, 1, 1}}> {{
        h = MatMul(x, w) r = Abs(h) {LONG_SUMS[name]} z = LayerNormalization(s, ones)
        y = MatMul(z, w) }}""")
    result = convert(with_weights(model, w=normal(4, 4) * 2), data={"x": normal(32, 4)})
    assert error_on(result, model, x=normal(60000, 4)) < 1e-2
    assert {"h", "y"} <= lowered(result)


def test_sum_that_is_scattered_into_a_few_places_holds_for_many_rows():
    model = parse("""g (float[n, 4] x, int64[n, 1] at) => (float[2, 4] y) { h = MatMul(x, w)
        r = Abs(h) s = ScatterND<reduction = "add">(zeros, at, r) z = LayerNormalization(s, ones)
        y = MatMul(z, w) }""")
    with_weights(model, w=normal(4, 4) * 4, zeros=np.zeros((2, 4)), ones=np.ones(4))
    long = {"x": normal(60000, 4), "at": np.arange(60000)[:, None] % 2}
    result = convert(model, data={name: array[:16] for name, array in long.items()})
    assert worst_error(run_rounded(result.model, long), run_fp32(model, long)) < 1e-2


def test_product_with_zeros_and_ones_is_a_long_sum_unless_it_picks_rows():
    model = parse("""g (float[m, n] path, float[n, 4] x) => (float[m, 4] y) {
        h = MatMul(x, w) r = Abs(h) s = MatMul(path, r) y = MatMul(s, w) }""")
    with_weights(model, w=normal(4, 4) * 2)
    for path, cause in ((np.eye(16, dtype=np.float32), "list"), (np.ones((2, 16), "f"), "length")):
        assert decisions(convert(model, data={"path": path, "x": normal(16, 4)}))["s"][1] == cause


def test_attention_over_a_dynamic_axis_is_no_long_sum():
    model = parse("""g (float[n, 8] x) => (float[n, 8] y) { t = Transpose(x) s = MatMul(x, t)
        p = Softmax(s) v = MatMul(x, w) y = MatMul(p, v) }""")
    result = convert(with_weights(model, w=normal(8, 8) * 4), data={"x": normal(32, 8)})
    assert {"s", "v", "y"} <= lowered(result)


MEAN, DEVIATION = np.array([37.77, -122.4, 50]), np.array([0.05, 0.05, 20])
STANDARDIZED = {
    "norm": "n = BatchNormalization(x, ones, zeros, mean, variance)",
    "written out": "d = Sub(x, mean) n = Div(d, deviation)",
    "by a reciprocal": "d = Add(x, negated) n = Mul(d, inverse)",
    "after a product": "h = MatMul(x, same) n = BatchNormalization(h, ones, zeros, mean, variance)",
}


@pytest.mark.parametrize(
    ("name", "probe"), [*((name, False) for name in STANDARDIZED), ("norm", True)]
)
def test_value_far_from_zero_is_standardized_in_fp32(name, probe):
    mean = MEAN if "Batch" in STANDARDIZED[name] else np.clip(MEAN, -90, 90)
    model = parse(
        f"g (float[b, 3] x) => (float[b, 8] y) {{ {STANDARDIZED[name]} y = MatMul(n, w) }}"
    )
    stored = {"mean": mean, "variance": DEVIATION**2, "deviation": DEVIATION, "same": np.eye(3)}
    stored |= {"negated": -mean, "inverse": 1 / DEVIATION}
    with_weights(model, w=(3, 8), ones=np.ones(3), zeros=np.zeros(3), **stored)
    result = convert(model, probe=probe)
    assert error_on(result, model, x=(normal(64, 3) * DEVIATION + mean).astype(np.float32)) < 1e-2
    assert (decisions(result)["n"], "y" in lowered(result)) == (("float32", "mean"), True)
    if probe:
        seen = result.report.check.coverage.inputs["x"]
        assert -123 < seen.least < -122


@pytest.mark.parametrize(
    "floor", ["Max(m, least)", "Add(m, least)", "Clip(m, least)", "Identity(m)"]
)
def test_spectrum_holds_down_to_the_floor_of_its_logarithm(floor):
    model = parse(f"""g (float[b, 16] x) => (float[b, 4] y) <float least = {{1e-12}}> {{
        f = MatMul(x, basis) p = Mul(f, f) m = MatMul(p, bank) g = {floor} l = Log(g)
        y = MatMul(l, w) }}""")
    with_weights(model, basis=(16, 16), bank=np.abs(normal(16, 8)), w=(8, 4))
    result = convert(model, data={"x": normal(8, 16)})
    loudness = np.logspace(0, -5, 8, dtype=np.float32)[:, None]
    assert error_on(result, model, x=normal(8, 16) * loudness) < 1e-2
    assert "y" in lowered(result)


def test_products_before_a_probability_are_not_kept_for_its_floor():
    model = parse("""g (float[b, 8] x) => (float[b, 8] y) <float least = {1e-9}> {
        h = MatMul(x, w) p = Softmax(h) g = Max(p, least) y = Log(g) }""")
    found = lowered(convert(with_weights(model, w=(8, 8))))
    assert ("h" in found, "p" in found) == (True, False)


def test_start_token_is_found_though_the_data_lacks_it():
    case = CASES / "start_token_outlier"
    result = convert(case / "model.onnx", data={"input_ids": np.arange(10, 34).reshape(2, 12)})
    feeds, expected = (dict(np.load(case / f"{name}.npz")) for name in ("feeds", "expected"))
    assert judged_error(result.model, feeds, expected) < 1e-2
    assert "input_ids on 600 of 600 rows" in str(result.report)


def test_row_that_only_the_next_layer_makes_unusual_is_found():
    table, w = normal(12000, 8), normal(8, 8, seed=2) / 3
    along = table[7001] / np.linalg.norm(table[7001])
    table -= np.outer(table @ along, along)
    table[7001], w[:, 0] = 2.6 * along, 120 * along
    model = parse("""g (int64[b, s] ids) => (float[b, s, 8] y) { e = Gather(table, ids)
        h = MatMul(e, w) p = Mul(h, h) r = Sqrt(p) y = MatMul(r, v) }""")
    result = convert(with_weights(model, table=table, w=w, v=(8, 8)))
    assert error_on(result, model, ids=np.array([[7001]])) < 1e-2


def test_unusual_row_is_tried_first_in_a_table_too_large_to_run_whole():
    table = normal(40000, 4)
    table[23456] *= 300
    model = parse("""g (int64[1, 8] ids) => (float[1, 8, 4] y) { e = Gather(table, ids)
        h = MatMul(e, w) p = Mul(h, h) r = Sqrt(p) y = MatMul(r, w) }""")
    result = convert(with_weights(model, table=table, w=normal(4, 4) * 2))
    assert error_on(result, model, ids=np.full((1, 8), 23456)) < 1e-2
    rows = result.report.check.coverage.rows["ids"]
    assert rows.tried < rows.total == 40000


def filters(shape, body, gain=1.0):
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}")
    kernel = np.full((1, 1, *[1] * (shape.count(",") - 1)), float(gain))
    return with_weights(model, w=kernel, ones=np.ones(1), zeros=np.zeros(1))


@pytest.mark.parametrize(
    ("shape", "x"),
    [
        ("b, 1, h, w", np.abs(normal(1, 1, 8, 8)).clip(0, 1) * 255),
        ("b, 1, t", normal(1, 1, 64) * 8000),
        ("b, 1, t", normal(1, 1, 64) * 3e-5),
    ],
    ids=["pixels", "int16", "silence"],
)
def test_other_magnitudes_are_protected_where_that_is_cheap(shape, x):
    gain = 3 if x.ndim == 4 else 1
    model = filters(shape, "a = Conv(x, w) p = Mul(a, a) s = Add(p, p) y = Sqrt(s)", gain)
    result = convert(model)
    assert error_on(result, model, x=x) < 1e-2
    assert "a" in lowered(result)
    assert all(reach.holds for reach in result.report.check.coverage.magnitudes)
    assert not [warning for warning in result.report.warnings if "'x'" in warning]


def test_magnitude_that_is_dear_to_protect_is_named_with_the_range_that_holds():
    model = filters("b, 1, h, w", "a = Conv(x, w) y = Conv(a, w)", gain=30)
    result = convert(model)
    (reach,) = result.report.check.coverage.magnitudes
    assert (reach.inputs, reach.holds, reach.level) == (("x",), False, 64)
    assert any("'x' from 0 to 255" in w and "up to 64" in w for w in result.report.warnings)
    white = np.ones((1, 1, 4, 4), np.float32)
    assert error_on(result, model, x=64 * white) < 1e-2 < error_on(result, model, x=255 * white)
    assert not convert(model, data={"x": white}).report.check.coverage.magnitudes
    assert not convert(model, "bfloat16").report.check.coverage.magnitudes


@pytest.mark.parametrize(("bias", "is_warned"), [(1, False), (0, True), (100, True)])
def test_magnitude_is_no_warning_where_the_biases_show_another_scale(bias, is_warned):
    layers = " ".join(f"h{n + 1} = Conv(h{n}, w, bias)" for n in range(8))
    model = filters("b, 1, h, w", f"h0 = Identity(x) {layers} a = Mul(h8, h8) y = Conv(a, w)", -1.1)
    report = convert(with_weights(model, bias=np.full(1, float(bias))), tolerance=1).report
    assert any("holds for" in warning for warning in report.warnings) == is_warned
    assert "x NOT from 0 to 255" in str(report)


@pytest.mark.parametrize(
    ("declared", "x"),
    [
        ("int16[b, 1, 1, t]", (normal(1, 1, 1, 64) * 8000).astype(np.int16)),
        ("int32[b, 1, t, 3]", np.full((1, 1, 8, 3), 255, np.int32)),
    ],
    ids=["audio", "pixels"],
)
def test_integer_signal_is_probed_over_its_range(declared, x):
    model = parse(f"""g ({declared} x) => (float[b, 1, ?, ?] y) {{
        f = Cast<to = 1>(x) a = Conv(f, w) p = Mul(a, a) y = Sqrt(p) }}""")
    result = convert(with_weights(model, w=np.full((1, 1, 1, 1), 2.0)))
    assert error_on(result, model, x=x) < 1e-2


def test_model_that_divides_by_255_is_probed_on_that_scale():
    model = parse("""g (float[b, 1, h, w] x) => (float[b, 1, h, w] y) <float full = {255}> {
        n = Div(x, full) y = Conv(n, w) }""")
    coverage = convert(with_weights(model, w=np.ones((1, 1, 1, 1)))).report.check.coverage
    assert coverage.inputs["x"].greatest > 255


def test_tokens_that_attend_to_each_other_are_not_taken_for_raw_features():
    report = convert(CASES / "mask_finfo_min" / "model.onnx").report
    assert not report.warnings
    assert "x NOT from 0 to 255" in str(report)


@pytest.mark.parametrize("name", ["mlp", "conv"])
def test_ordinary_model_gets_no_warning_about_its_inputs(name):
    report = convert(CASES.parents[2] / "models" / f"{name}.onnx").report
    assert not [warning for warning in report.warnings if "holds for" in warning]
    assert "extreme" not in report.fp32_causes


def layer(outputs="float[b, 3] y", more=""):
    model = parse(f"g (float[b, 4] x) => ({outputs}) {{ y = MatMul(x, w) {more} }}")
    return with_weights(model, w=(4, 3))


def missing(rows):
    x = normal(8, 4)
    x[rows, 2] = np.nan
    return {"x": x}


@pytest.mark.parametrize(
    "call",
    [
        lambda model, data: ampc.convert(model, data=data),
        lambda model, data: ampc.convert(model, validate=data),
        lambda model, data: ampc.check(model, model, data),
    ],
    ids=["convert", "validate", "check"],
)
def test_data_on_which_nothing_is_finite_is_refused(call):
    model = layer("float[b, 3] y, int64[b, 1] best", "best = ArgMax<axis = 1>(y)")
    with pytest.raises(ampc.AmpcError, match=r"nothing finite.*proves nothing.* is in 'x'"):
        call(model, missing(slice(None)))


def test_data_on_which_some_is_not_finite_is_said_to_prove_less():
    model, data = layer(), [missing([0, 1]), missing(slice(None))]
    report, checked = convert(model, data=data).report, ampc.check(model, model, data)
    for said in (" ".join(report.warnings), " ".join(checked.notes)):
        assert "nothing finite on 1 batch" in said
        assert "not finite in 25% of 'y'" in said
    assert report.check.batches == 1


def test_choice_among_nan_is_said_to_prove_nothing():
    model = layer("int64[b, 1] best", "best = ArgMax<axis = 1>(y)")
    assert "chooses 'best' among NaN" in ampc.check(model, model, missing(slice(None))).notes[0]


def test_nan_that_the_model_fills_in_is_no_fault():
    model = parse("""g (float[b, 4] x) => (float[b, 3] y) <float zero = {0}> {
        gap = IsNaN(x) filled = Where(gap, zero, x) y = MatMul(filled, w) }""")
    report = convert(with_weights(model, w=(4, 3)), data=missing(slice(None))).report
    assert report.passed and not report.check.caveats
