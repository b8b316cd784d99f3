"""Rewrites in fp32: each must leave the numbers as they were."""

import numpy as np
import onnx
import pytest

import ampc
from ampc.graph.io.save import to_proto
from ampc.graph.opset import obstacle, raise_opset
from ampc.passes.manager import load_normalized
from ampc.rewrite.legalize import write_out
from ampc.targets import find_target
from tests.conversion.judging import convert, normal, run_fp32, run_rounded, with_weights
from tests.helpers import CASES, case_names, parse, relative_error


def op_types(model):
    return [node.op_type for node in model.graph.node]


def assert_same(before, after, feeds):
    onnx.checker.check_model(after, full_check=True)
    expected, actual = run_fp32(before, feeds), run_fp32(after, feeds)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=2e-5, atol=2e-6)


NUMBERS = """<float one = {1}, float two = {2}, float three = {3}, float half = {0.5},
    float root = {1.4142135}, float over = {0.70710678}, float eps = {1e-12}, float back = {-0.5},
    float c = {0.044715}, float k = {0.7978846}>"""
CENTER = "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m)"
SPREAD = "v = ReduceMean<axes = [-1]>(q) e = Add(v, eps)"
PATTERNS = [
    ("a = Div(x, root) e = Erf(a) p = Add(e, one) q = Mul(x, p) y = Mul(q, half)", ["Gelu"]),
    ("a = Mul(over, x) e = Erf(a) p = Add(one, e) q = Mul(half, x) y = Mul(p, q)", ["Gelu"]),
    (
        "p = Pow(x, three) a = Mul(p, c) s = Add(x, a) i = Mul(s, k) t = Tanh(i) u = Add(t, one)"
        " h = Mul(x, half) y = Mul(h, u)",
        ["Gelu"],
    ),
    ("a = Div(x, two) e = Erf(a) p = Add(e, one) q = Mul(x, p) y = Mul(q, half)", None),
    (
        f"{CENTER} q = Pow(d, two) {SPREAD} r = Sqrt(e) n = Div(d, r) s = Mul(n, g) y = Add(b, s)",
        ["LayerNormalization"],
    ),
    (f"{CENTER} q = Mul(d, d) {SPREAD} r = Pow(e, back) y = Mul(r, d)", ["LayerNormalization"]),
    (
        f"q = Pow(x, two) {SPREAD} r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i)"
        " s = Mul(g, n) y = Add(s, b)",
        ["RMSNormalization", "Add"],
    ),
    (f"{CENTER} q = Pow(d, two) {SPREAD} r = Sqrt(e) n = Div(d, r) y = Add(n, v)", None),
    (f"{CENTER} q = Pow(d, two) {SPREAD} r = Sqrt(e) y = Div(x, r)", None),
    ("q = Mul(x, x) v = ReduceMean<axes = [0]>(q) e = Add(v, eps) r = Sqrt(e) y = Div(x, r)", None),
]


def written_out(body):
    model = parse(f"g (float[3, 8] x) => (float[3, 8] y) {NUMBERS} {{ {body} }}", 13)
    return with_weights(model, g=(8,), b=(8,))


@pytest.mark.parametrize(("body", "expected"), PATTERNS)
def test_fusing_finds_true_patterns_only(body, expected):
    model = written_out(body)
    fused = ampc.run_passes(model, "fuse").model
    assert op_types(fused) == (expected or op_types(model))
    assert_same(model, fused, {"x": normal(3, 8) * 3})


def test_unfused_patterns_are_treated_as_a_whole():
    gelu = convert(
        written_out(PATTERNS[2][0]),
        data={"x": normal(3, 8)},
        keep_opset=True,
        op_lists=ampc.OpLists(low=["Tanh"]),
    )
    assert {row.precision for row in gelu.report.nodes if row.op != "Cast"} == {"float16"}
    norm = convert(written_out(PATTERNS[4][0]), keep_opset=True, placement="follow")
    assert {row.precision for row in norm.report.nodes} == {"float32"}
    assert norm.model.opset_import[0].version == 13


def test_a_tied_weight_is_stored_once():
    text = "g (int64[3] i) => (float[3, 64] y) { e = Gather(table, i) y = MatMul(e, head) }"
    table = normal(64, 32)
    result = convert(with_weights(parse(text), table=table, head=table.T.copy()))
    assert result.report.weight_bytes == table.size * 2
    assert result.report.error < 1e-3


def test_a_weight_read_in_both_types_is_stored_once():
    text = (
        "g (float[2, 64] x) => (float[2, 64] y, float[64, 64] z) { y = MatMul(x, w) z = Atan(w) }"
    )
    assert convert(with_weights(parse(text), w=(64, 64))).report.weight_bytes == 64 * 64 * 4


def test_no_cast_that_changes_nothing_is_left():
    text = """g (float[4, 4] x) => (float[4, 4] y) { same = Cast<to = 1>(x) a = MatMul(same, same)
        wide = Cast<to = 1>(a) half = Cast<to = 10>(wide) back = Cast<to = 1>(half)
        y = MatMul(back, wide) }"""
    assert op_types(convert(parse(text)).model) == ["Cast", "MatMul", "MatMul", "Cast"]


OLD_FORMS = [
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
    (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]>(x)'),
    (7, "a = Clip<max = 0.5>(x) y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(a)"),
    (7, "y = BatchNormalization<spatial = 1>(x, g, g, g, positive)"),
    (9, "a = Slice<starts = [1], ends = [3], axes = [2]>(x) y, i = TopK<k = 2>(a)"),
    (9, "y = Dropout<ratio = 0.3>(x)"),
    (10, "s = Constant<value = float[4] {1, 1, 0.6, 0.6}>() y = Resize(x, s)"),
    (11, "a = Softmax(x) b = LogSoftmax<axis = 2>(a) y = Softmax<axis = 3>(b)"),
    (11, "a, b = Split<axis = 2>(x) c, d = Split<axis = 3, split = [1, 4]>(a) y = Add(b, c)"),
    (12, "a = ReduceSum<axes = [1]>(x) b = Squeeze<axes = [1]>(a) y = Unsqueeze<axes = [0]>(b)"),
    (13, "a = ReduceMax<axes = [2]>(x) y = ReduceL2<axes = [-1]>(a)"),
    (16, 'y = GridSample<mode = "bicubic">(x, grid)'),
    (18, "y = GroupNormalization<num_groups = 1>(x, single, single)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
def test_raising_the_opset_keeps_the_meaning(opset, body):
    model = parse(f"g (float[1, 2, 4, 5] x) => (float[A, B, C, D] y) {{ {body} }}", opset)
    with_weights(model, g=(2,), single=(1,), positive=np.array([1.0, 2.0]), grid=(1, 3, 3, 2))
    raised = load_normalized(model)
    raise_opset(raised, 21)
    assert_same(model, to_proto(raised), {"x": normal(1, 2, 4, 5)})


def test_every_case_keeps_its_meaning_at_a_newer_opset():
    for name in case_names():
        model = load_normalized(CASES / name / "model.onnx")
        assert obstacle(model, 21) is None
        raise_opset(model, 21)
        feeds = dict(np.load(CASES / name / "feeds.npz"))
        assert_same(onnx.load(CASES / name / "model.onnx"), to_proto(model), feeds)


@pytest.mark.parametrize(
    "body",
    [
        "y = Elu<alpha = 0.7>(x)",
        "y = Selu(x)",
        "y = ThresholdedRelu<alpha = 0.2>(x)",
        "y = InstanceNormalization(x, g, b)",
        "y = Dropout(x)",
        *(
            f"{results} = MaxPool<{settings}>(x) {more}"
            for results, more in (("y", ""), ("m, i", "y = Cast<to = 1>(i)"))
            for settings in (
                "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]",
                "kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1",
                "kernel_shape = [2, 2], strides = [3, 3], pads = [1, 0, 1, 1], ceil_mode = 1",
                "kernel_shape = [2, 2], dilations = [2, 1]",
                'kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"',
            )
        ),
    ],
)
def test_ops_that_lose_their_kernels_are_written_out(body):
    model = parse(f"g (float[2, 3, 7, 6] x) => (float[A, B, C, D] y) {{ {body} }}", 22)
    with_weights(model, g=(3,), b=(3,))
    rewritten = load_normalized(model)
    assert write_out(rewritten, find_target("cuda"), [rewritten.graph[0]]) == 1
    assert_same(model, to_proto(rewritten), {"x": np.round(normal(2, 3, 7, 6) * 2) / 2})


@pytest.mark.parametrize("opset", [13, 23])
def test_a_bfloat16_network_keeps_all_its_work_on_the_gpu(opset, null_device, tmp_path):
    text = """g (float[N, 2, 8, 8] x) => (float[N, 2, 2, 2] y) <float r = {0.25}, bool on = {1}> {
        a = Conv(x, w) b = InstanceNormalization(a, g, g) c = Elu(b)
        d = MaxPool<kernel_shape = [3, 3]>(c) e = Dropout(d, r, on) y = Conv(e, w) }"""
    result = convert(
        with_weights(parse(text, opset), w=(2, 2, 3, 3), g=(2,)), "bfloat16", probe=False
    )
    result.save(tmp_path / "model.onnx")
    plan = null_device.plan(tmp_path / "model.onnx", {"x": normal(8, 2, 8, 8)})
    assert (plan["cpu_float_ops"], plan["low_heavy"]) == ({}, 1)


@pytest.mark.parametrize("keep_opset", [False, True])
def test_written_out_dropout_drops_the_right_share(keep_opset):
    text = """g (float[4000] x) => (float[4000] y) <float r = {0.25}, bool on = {1}> {
        n = RMSNormalization(x, x) y = Dropout(n, r, on) }"""
    model = convert(parse(text, 23), "bfloat16", probe=False, keep_opset=keep_opset).model
    assert "Dropout" not in op_types(model)
    y = run_rounded(model, {"x": np.ones(4000, np.float32)})["y"]
    assert abs((y == 0).mean() - 0.25) < 0.03
    assert relative_error(y.max(), 4 / 3) < 1e-2


def test_a_dropout_does_not_make_a_bfloat16_conversion_look_wrong():
    text = """g (float[4, 2, 8, 8] x) => (float[4, 2, 6, 6] y) <float r = {0.25}, bool on = {1}> {
        c = Conv(x, w) y = Dropout(c, r, on) }"""
    report = convert(with_weights(parse(text), w=(2, 2, 3, 3)), "bfloat16").report
    assert report.passed
    assert report.low_share == 1


@pytest.mark.parametrize(("opset", "expected"), [(29, 28), (22, 21)])
def test_an_opset_that_is_only_a_stamp_is_lowered_to_one_with_kernels(opset, expected):
    op = "Relu" if opset == 29 else "Elu"
    model = parse(f"g (float[4, 4] x) => (float[4, 4] y) {{ a = MatMul(x, x) y = {op}(a) }}", opset)
    result = convert(model)
    assert result.model.opset_import[0].version == expected
    assert result.report.check is not None
