"""Each safety rule, with no data and no probe, on a model that would break without it."""

import numpy as np
import pytest

import ampc
from ampc.precision.rules import RULES
from tests.conversion.judging import (
    FUSING_ATTENTION,
    convert,
    judged_error,
    normal,
    run_fp32,
    with_weights,
)
from tests.helpers import parse

# Each body computes t from h, between two products, so that placement alone would lower all of it.
BODIES = {
    "range": """<float big = {1e6}, float back = {1e-6}> {
        a = Mul(h, big) b = Relu(a) t = Mul(b, back)""",
    "range:tiny": """<float k = {1e-9}, float back = {1e9}> {
        a = Mul(h, k) b = Neg(a) t = Mul(b, back)""",
    "range:filled": """{ s = Shape(h) f = ConstantOfShape<value = float[1] {1e6}>(s)
        a = Mul(h, f) t = Div(a, f)""",
    "norm": """<float k = {100}, int64[1] last = {-1}> { a = Mul(h, k) b = Mul(a, k) q = Mul(b, b)
        m = ReduceMean(q, last) r = Sqrt(m) t = Div(b, r)""",
    "epsilon": """<float zero = {0}, float eps = {5e-8}, float k = {0.0002}> { z = Mul(h, zero)
        d = Add(z, eps) r = Sqrt(d) a = Mul(h, k) t = Div(a, r)""",
    "sum": """<float k = {60}, int64[2] times = {1, 512}, int64[1] last = {-1}> { a = Abs(h)
        b = Mul(a, k) c = Tile(b, times) s = ReduceSum(c, last) u = Div(c, s)
        v = ReduceMax(u, last) w2 = Div(u, v) p = ReduceMax(w2, last) t = Mul(h, p)""",
    "sum:mean": """<float k = {60}, int64[2] times = {1, 512}, int64[1] last = {-1}> { a = Abs(h)
        b = Mul(a, k) c = Tile(b, times) s = ReduceMean(c, last) t = Div(b, s)""",
    "accumulation": """<float k = {400}, int64[1] last = {-1}> { a = Mul(h, k)
        s = ReduceSumSquare(a, last) r = Sqrt(s) t = Div(a, r)""",
    "growth": """<float k = {12}, float one = {1}> { a = Mul(h, k) e = Exp(a) b = Add(e, one)
        t = Log(b)""",
    "choice": """<float k = {2049}> { a = Mul(x, k) f = Floor(a) d = Sub(a, f) t = Mul(h, d)""",
    "count": """<int64 from = {9001}, int64 to = {9009}, int64 one = {1}> {
        whole = Range(from, to, one) p = Cast<to = 1>(whole) s = Sin(p) t = Mul(h, s)""",
    "update": """<float rate = {0.0002}, float back = {3000}> { s = Mul(h, rate) n = Add(h, s)
        d = Sub(n, h) t = Mul(d, back)""",
    "offset": "<float k = {1500}> { a = Add(h, k) b = Transpose(a) c = Sub(b, k) t = Transpose(c)",
    "accumulator": """<int64 n = {3000}, float k = {0.02}> { a = Tanh(h) step = Mul(a, k)
        t = Loop(n, "", h) <body = b (int64 i, bool go, float[8, 8] total)
        => (bool on, float[8, 8] next)
        { on = Identity(go) next = Add(total, step) }>""",
}


def between_products(body):
    constants, _, nodes = body.partition("> {") if body.startswith("<") else ("", "", body[1:])
    head = f"g (float[8, 8] x) => (float[8, 8] y) {constants}{'>' if constants else ''}"
    model = parse(f"{head} {{ h = MatMul(x, w) {nodes} y = MatMul(t, v2) }}")
    return with_weights(model, w=(8, 8), v2=(8, 8))


def error_of(model, feeds, **options):
    result = convert(model, probe=False, **options)
    return judged_error(result.model, feeds, run_fp32(model, feeds)), result


@pytest.mark.parametrize("name", BODIES)
def test_rule_prevents_its_fault(name, monkeypatch):
    model, feeds, rule = between_products(BODIES[name]), {"x": normal(8, 8)}, name.split(":")[0]
    for other in set(RULES) - {rule}:
        monkeypatch.delitem(RULES, other)
    error, result = error_of(model, feeds)
    assert error < 1e-2
    assert rule in result.report.fp32_causes
    assert result.report.ops["MatMul"] == {"float16": 2}
    monkeypatch.delitem(RULES, rule)
    assert error_of(model, feeds)[0] > 1e-2


def attention(mask_nodes, mask_type="int64"):
    text = f"""g (float[2, 6, 8] x, {mask_type}[2, 1, 6] given) => (float[2, 6, 8] y)
        <float one = {{1}}, float zero = {{0}}, float billion = {{-1e9}},
         float least = {{-3.4028234e38}}> {{
        q = MatMul(x, w) t = Transpose<perm = [0, 2, 1]>(x) raw = MatMul(q, t)
        scores = Mul(raw, one) {mask_nodes}
        p = Softmax<axis = -1>(masked) y = MatMul(p, x) }}"""
    return with_weights(parse(text), w=(8, 8))


INVERTED = "f = Cast<to = 1>(given) off = Sub(one, f)"
PADDING = np.array([[[1, 1, 1, 1, 0, 0]], [[0, 0, 0, 0, 0, 0]]])
MASKS = {
    "scaled": (f"{INVERTED} m = Mul(off, least) masked = Add(scores, m)", PADDING, True),
    "billion": (f"{INVERTED} m = Mul(billion, off) masked = Add(m, scores)", PADDING, True),
    "selected": ("m = Where(given, zero, least) masked = Add(scores, m)", PADDING > 0, True),
    "filled": ("masked = Where(given, scores, least)", PADDING > 0, True),
    "summed": (
        f"{INVERTED} m = Mul(off, billion) n = Transpose<perm = [0, 2, 1]>(m) both = Add(m, n)"
        " masked = Add(scores, both)",
        PADDING,
        False,
    ),
    "fed": ("masked = Add(scores, given)", ((1 - PADDING) * -1e9).astype(np.float32), False),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MASKS)
def test_masks_match_fp32_even_on_a_fully_masked_row(name, dtype):
    nodes, mask, is_lowered = MASKS[name]
    model = attention(nodes, {"float32": "float"}.get(mask.dtype.name, mask.dtype.name))
    error, result = error_of(
        model, {"x": normal(2, 6, 8), "given": mask}, dtype=dtype, without_rewrites=FUSING_ATTENTION
    )
    assert error < {"float16": 1e-2, "bfloat16": 5e-2}[dtype]
    assert result.report.ops["MatMul"] == {dtype: 3}
    if is_lowered:
        assert result.report.ops["Softmax"] == {dtype: 1}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mild_mask_keeps_the_scores_of_a_fully_masked_row(dtype):
    model = attention(
        f"{INVERTED} k = Constant<value_float = -1e4>() m = Mul(off, k) masked = Add(scores, m)"
    )
    result = convert(model, dtype, without_rewrites=FUSING_ATTENTION)
    feeds = {"x": normal(2, 6, 8), "given": PADDING}
    assert result.report.ops["Softmax"] == {dtype: 1}
    assert judged_error(result.model, feeds, run_fp32(model, feeds)) < 2e-2


@pytest.mark.parametrize(("angle", "precision"), [("h", "float16"), ("x", "float32")])
def test_a_small_angle_is_lowered_unless_a_real_input_could_make_it_large(angle, precision):
    model = between_products(f"{{ s = Sin({angle}) t = Add(h, s)")
    assert convert(model).report.ops["Sin"] == {precision: 1}
    assert ("count" in convert(model).report.fp32_causes) == (precision == "float32")


def test_a_trained_batch_norm_keeps_its_statistics_in_fp32():
    model = between_products("{ t = BatchNormalization(h, gain, bias, bias, spread)")
    with_weights(model, gain=(8,), bias=(8,), spread=np.linspace(1, 2, 8))
    step = ampc.decorate(ampc.optim.SGD(), level="O2").minimize(model, "mse:y")
    assert step.report.ops["BatchNormalization"] == {"float32": 1}
    assert convert(model).report.ops["BatchNormalization"] == {"float16": 1}


def test_all_that_decides_a_shape_stays_fp32():
    text = """g (float[1, 8] x) => (float[N] y, float[1, 8] z) {
        h = MatMul(x, w) a = Abs(h) c = Ceil(a) s = ReduceSum<keepdims = 0>(c)
        n = Cast<to = 7>(s) at = Constant<value_ints = [0]>() shape = Unsqueeze(n, at)
        y = ConstantOfShape(shape) z = MatMul(x, v) }"""
    report = convert(with_weights(parse(text), w=(8, 8), v=(8, 8)), probe=False).report
    assert [(row.precision, row.cause) for row in report.nodes if row.op == "MatMul"] == [
        ("float32", "shape"),
        ("float16", "list"),
    ]


def test_a_quantized_product_is_left_for_the_runtime_to_fuse():
    text = """g (int8[4, 4] a, int8[4, 4] b) => (float[4, 4] y) <float s = {0.1}> {
        fa = DequantizeLinear(a, s) fb = DequantizeLinear(b, s) p = MatMul(fa, fb)
        y = MatMul(p, p) }"""
    report = convert(parse(text), probe=False).report
    assert [row.cause for row in report.nodes if row.op == "MatMul"] == ["quantized", "list"]


def test_a_vanishing_bias_is_no_reason_for_fp32():
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = Gemm(x, w, b) }")
    result = convert(with_weights(model, w=(8, 8), b=np.full(8, 1e-10)), probe=False)
    assert result.report.low_share == 1
