"""Fusions for speed, as a conversion applies them. tests/rewrites holds each to its source."""

import numpy as np
import pytest

import ampc
from ampc.precision.rules import RULES
from tests.conversion.judging import (
    convert,
    decisions,
    judged_error,
    normal,
    run_fp32,
    with_weights,
)
from tests.helpers import parse

SKIP, GELU = "com.microsoft.SkipLayerNormalization", "com.microsoft.BiasGelu"
BLOCK = """g (float[N, T, 32] x) => (float[N, T, 32] y) {
    e = MatMul(x, w0) n1 = LayerNormalization(e, gain, b) p1 = MatMul(n1, w1) a1 = Add(p1, b)
    act = Gelu(a1) p2 = MatMul(act, w2) a2 = Add(p2, b) scaled = Mul(a2, gain) sum = Add(e, scaled)
    n2 = LayerNormalization(sum, gain, b) p3 = MatMul(n2, w3) y = Add(sum, p3) }"""
FEEDS = {"x": normal(2, 5, 32)}


def block():
    weights = {f"w{n}": (32, 32) for n in range(4)}
    return with_weights(parse(BLOCK), gain=1 + normal(32) / 8, b=normal(32, seed=2), **weights)


def domains(result):
    model = result.model
    return {node.domain for node in model.graph.node} | {o.domain for o in model.opset_import}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_a_pre_norm_block_takes_fewer_launches(dtype, tolerance, null_device, tmp_path):
    launches = []
    for standard_ops in (False, True):
        result = convert(block(), dtype, data=FEEDS, standard_ops=standard_ops)
        assert domains(result) == ({""} if standard_ops else {"", "com.microsoft"})
        assert "Mul" not in result.report.ops
        other = {"x": normal(3, 9, 32)}
        assert judged_error(result.model, other, run_fp32(block(), other)) < tolerance
        result.save(tmp_path / "block.onnx")
        launches.append(null_device.plan(tmp_path / "block.onnx", FEEDS)["launches"])
    assert launches[0] == launches[1] - 2


@pytest.mark.webgpu
def test_the_fused_block_is_right_on_webgpu():
    result = convert(block(), data=FEEDS, target="webgpu", device="cpu")
    assert result.report.ops[SKIP] == result.report.ops[GELU] == {"float16": 1}
    assert ampc.check(block(), result.model, FEEDS, device="webgpu").error < 5e-3


@pytest.mark.parametrize(("bias", "precision"), [(normal(32), "float16"), (np.ones(32), "float32")])
def test_a_fused_bias_still_shows_that_no_row_is_flat(bias, precision):
    text = """g (float[N, T, 32] x) => (float[N, T, 32] y) { p = MatMul(x, w) a = Add(p, b)
        sum = Add(a, x) n = LayerNormalization<epsilon=1e-12>(sum, gain) y = MatMul(n, w) }"""
    model = with_weights(parse(text), w=(32, 32), gain=(32,), b=bias)
    assert convert(model, target="webgpu", probe=False).report.ops[SKIP] == {precision: 1}


def test_plain_onnx_and_steps_get_no_op_of_the_runtime():
    assert domains(convert(block(), target="onnx")) == {""}
    step = ampc.decorate(ampc.optim.SGD(0.1)).minimize(block(), "mse:y", probe=False)
    assert {node.domain for node in step.to_proto().graph.node} == {""}
    assert {"w2", "gain"} <= set(step.manifest.parameters)


def test_a_plan_remembers_that_it_has_standard_ops_alone(tmp_path):
    result = convert(block(), standard_ops=True)
    result.save_plan(tmp_path / "plan.json")
    assert domains(convert(block(), plan=tmp_path / "plan.json")) == {""}


def test_what_the_user_keeps_in_fp32_stays_so(monkeypatch):
    pinned = convert(block(), op_lists=ampc.OpLists(fp32=["Gelu"]))
    assert decisions(pinned)["act"] == ("float32", "user")
    monkeypatch.setitem(RULES, "sums", None)  # so that it is forgotten afterwards
    ampc.safety_rule("sums")(lambda node: "it is the sum" * (node.outputs[0].name == "sum"))
    ruled = convert(block())
    assert decisions(ruled)["sum"] == ("float32", "sums")
    assert SKIP not in ruled.report.ops


def test_a_tensor_near_overflow_is_not_fused_out_of_sight():
    text = """g (float[N, 4] x) => (float[N, 4] y) { p = MatMul(x, w) a = Add(p, b) y = Gelu(a) }"""
    model = with_weights(parse(text), w=np.eye(4), b=np.full(4, -3e3))
    result = convert(model, data={"x": np.full((2, 4), -1.5e4, np.float32)})
    assert GELU not in result.report.ops
    assert decisions(result)["a"] == ("float32", "overflow")


@pytest.mark.parametrize(("keep_opset", "precision"), [(False, "float16"), (True, "float32")])
def test_the_opset_is_raised_where_that_gives_a_kernel(keep_opset, precision):
    text = """g (float[1, 8, 64, 64] x) => (float[1, 8, 64, 64] y)
        <float low = {0}, float high = {6}>
        { a = Conv(x, w) c = Clip(a, low, high) y = Conv(c, w) }"""
    model = with_weights(parse(text, 11), w=(8, 8, 1, 1))
    assert convert(model, keep_opset=keep_opset).report.ops["Clip"] == {precision: 1}


EMBEDDED = """g (float[N, T, 32] x) => (float[N, T, 32] y)
    <int64[1] zero = {0}, int64[1] one = {1}> {
    length = Shape<start=1, end=2>(x) ids = Slice(positions, zero, length, one)
    rows = Gather(table, ids) sum = Add(rows, x) n = LayerNormalization(sum, gain, gain)
    p = MatMul(n, w) y = Add(p, sum) }"""


def embedded(positions):
    return with_weights(parse(EMBEDDED), positions=positions, table=(9, 32), gain=(32,), w=(32, 32))


@pytest.mark.parametrize("target", ["cuda", pytest.param("webgpu", marks=pytest.mark.webgpu)])
def test_positions_go_into_the_first_norm(target):
    model = embedded(np.arange(9)[None])
    result = convert(model, data=FEEDS, target=target, device="cpu")
    assert SKIP in result.report.ops
    assert "Gather" not in result.report.ops
    other = {"x": normal(3, 8, 32)}
    device = "webgpu" if target == "webgpu" else "cpu"
    assert ampc.check(model, result.model, other, device=device).error < 3e-3
    assert "Gather" in convert(embedded(np.arange(9)[None, ::-1]), data=FEEDS).report.ops


def test_a_cast_that_the_norm_and_the_residual_share_is_seen_through():
    text = """g (float[N, T, 32] x) => (float[N, T, 32] y) {
        p = MatMul(x, w) sum = Add(x, p) wide = Cast<to=1>(sum) n = LayerNormalization(wide, gain)
        q = MatMul(n, w) y = Add(wide, q) }"""
    assert SKIP in convert(with_weights(parse(text), w=(32, 32), gain=(32,))).report.ops


def test_moves_that_cancel_are_dropped_and_older_plans_still_apply(tmp_path):
    text = """g (float[N, 5, 32] x) => (float[N, 5, 32] y)
        <int64[2] rows = {-1, 32}, int64[3] back = {-1, 5, 32}> {
        p = MatMul(x, w) a = Transpose<perm=[1, 2, 0]>(p) b = Transpose<perm=[2, 0, 1]>(a)
        c = Reshape(b, rows) d = Reshape(c, back) y = MatMul(d, w) }"""
    model = with_weights(parse(text), w=(32, 32))
    ampc.run_passes(model, "classify,place,cast").save_plan(tmp_path / "plan.json")
    for result in (convert(model, data=FEEDS), convert(model, plan=tmp_path / "plan.json")):
        assert set(result.report.ops) == {"MatMul", "Cast"}
        assert judged_error(result.model, FEEDS, run_fp32(model, FEEDS)) < 2e-3


def test_arithmetic_on_constants_is_left_for_the_runtime_to_fold(null_device, tmp_path):
    text = """g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) <int64[4] sizes = {1, 8, 6, 6}> {
        t = Transpose<perm=[0, 3, 1, 2]>(table) r = Resize<mode="cubic">(t, "", "", sizes)
        c = Conv(x, w) y = Add(c, r) }"""
    model = with_weights(parse(text), table=(1, 16, 16, 8), w=(8, 8, 1, 1))
    result = convert(model)
    assert decisions(result)["r"] == ("float32", "folding")
    assert result.report.ops["Transpose"] == {"float16": 1}
    result.save(tmp_path / "folded.onnx")
    assert (
        "Resize" not in null_device.plan(tmp_path / "folded.onnx", {"x": normal(2, 8, 6, 6)})["ops"]
    )
