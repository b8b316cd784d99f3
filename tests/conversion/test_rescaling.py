"""Exact rescaling: streams that overflow fp16 and end in a norm."""

import json
import random

import numpy as np
import onnx
import pytest

import ampc
from tests.conversion.judging import (
    convert,
    decisions,
    judged_error,
    normal,
    run_fp32,
    run_on_webgpu,
    with_weights,
    worst_error,
)
from tests.helpers import parse

D = 40  # a weight is then too large to be copied freely
FEEDS = {"x": normal(2, 5, D)}
NORMS = {
    "layer": "{y} = LayerNormalization<epsilon=5e4>({x}, gain, b)",
    "rms": "{y}p = Pow({x}, two) {y}m = ReduceMean({y}p, last) {y}e = Add({y}m, eps)"
    " {y}r = Sqrt({y}e) {y}i = Reciprocal({y}r) {y}n = Mul({x}, {y}i) {y} = Mul({y}n, gain)",
    "summed": "{y}p = Mul({x}, {x}) {y}s = ReduceSum({y}p, last) {y}m = Div({y}s, two)"
    " {y}e = Add({y}m, eps) {y}r = Sqrt({y}e) {y} = Div({x}, {y}r)",
    "length": "{y}l = ReduceL2({x}, last) {y}c = Clip({y}l, eps) {y} = Div({x}, {y}c)",
    "instance": "{y} = InstanceNormalization<epsilon=5e4>({x}, rows, rows)",
    "batch": "{y} = BatchNormalization<epsilon=5e4>({x}, rows, rows, rows, spread)",
    "skip": "{y} = com.microsoft.SkipLayerNormalization<epsilon=5e4>({x}, {x}, gain, b, b)",
}


def model_of(body, outputs="float[N, 5, 40] y", epsilon=5e4):
    """The epsilons are large, so that one that was not adjusted shows."""
    text = f"""g (float[N, 5, {D}] x) => ({outputs})
        <float two = {{2}}, float eps = {{{epsilon}}}, int64[1] last = {{-1}}> {{ {body} }}"""
    weights = {f"w{n}": (D, D) for n in range(9)} | {
        "gain": 1 + normal(D) / 8, "b": normal(D, seed=2), "rows": 1 + normal(5) / 8,
        "spread": np.full(5, 1e9), "big": normal(D, D, seed=3) * 3e3,
    }  # fmt: skip
    model = parse(text)
    used = {name for node in model.graph.node for name in node.input} | set(text.split())
    return with_weights(model, **{name: item for name, item in weights.items() if name in used})


def blocks():
    """Two pre-norm blocks, of which the first has a gated layer with large results."""
    first, second, last = (NORMS["rms"].format(x=x, y=y) for x, y in ("en", "sk", "tl"))
    body = f"""e = MatMul(x, w0) {first} u = MatMul(n, w1) g = MatMul(n, w2) a = Gelu(g)
        h = Mul(a, u) d = MatMul(h, big) o = Add(d, b) s = Add(e, o) {second} f = MatMul(k, w3)
        r = Relu(f) q = MatMul(r, w4) t = Add(s, q) {last} y = MatMul(l, w5)"""
    return model_of(body, epsilon=1e-6)


def rescaled_in_fp32(model):
    calibrate = {"name": "calibrate", "data": FEEDS, "device": "cpu"}
    result = ampc.run_passes(model, [calibrate, "rescale"])
    onnx.checker.check_model(result.model, full_check=True)
    changed = [name for node in result.model.graph.node for name in node.output if "/res" in name]
    return result.model, changed


def assert_same_in_fp32(model, source):
    feeds = {"x": normal(3, 5, D, seed=7)}
    assert worst_error(run_fp32(model, feeds), run_fp32(source, feeds)) < 1e-6


@pytest.mark.parametrize("norm", NORMS)
def test_no_fp32_result_changes_whatever_the_norm(norm):
    source = model_of(f"d = MatMul(x, big) s = Add(d, b) {NORMS[norm].format(x='s', y='y')}")
    model, changed = rescaled_in_fp32(source)
    assert "s/rescaled" in changed
    assert len(model.graph.node) == len(source.graph.node)
    assert_same_in_fp32(model, source)


def test_a_residual_stream_is_lowered_with_no_island():
    source = blocks()
    plain = convert(source, data=FEEDS, without_rewrites=["rescale"])
    assert decisions(plain)["d"] == ("float32", "overflow")
    result = convert(source, data=FEEDS)
    assert result.report.ops["Cast"] == {"float16": 1, "float32": 1}
    assert result.report.ops["Mul"] == {"float16": 1}
    assert any("rescaled by 2^-" in note for note in result.report.notes)
    other = {"x": normal(3, 5, D, seed=4)}
    assert judged_error(result.model, other, run_fp32(source, other)) < 3e-3


@pytest.mark.webgpu
def test_a_rescaled_stream_is_right_on_webgpu():
    result = convert(blocks(), data=FEEDS, target="webgpu", device="cpu")
    assert "d/rescaled" in {row.result for row in result.report.nodes}
    assert worst_error(run_on_webgpu(result.model, FEEDS), run_fp32(blocks(), FEEDS)) < 1e-2


@pytest.mark.parametrize(
    "body",
    [
        "d = MatMul(x, big) y = Softmax(d)",
        "d = MatMul(x, big) y = MatMul(d, w0)",
        "d = MatMul(x, big) t = Tanh(d) y = LayerNormalization(t, gain)",
        "d = MatMul(x, big) n, mean = LayerNormalization(d, gain) y = Add(n, mean)",
        "d = MatMul(x, big) c = Sin(d) k = Add(c, two) y = LayerNormalization(k, gain)",
    ],
)
def test_what_is_needed_at_its_own_size_is_left(body):
    assert not rescaled_in_fp32(model_of(body))[1]


def test_a_stream_whose_small_values_would_vanish_is_left():
    body = "d = MatMul(x, big) e = MatMul(x, tiny) s = Add(d, e) y = LayerNormalization(s, gain)"
    assert not rescaled_in_fp32(with_weights(model_of(body), tiny=np.eye(D) * 2e-3))[1]
    assert rescaled_in_fp32(with_weights(model_of(body), tiny=np.eye(D)))[1]


def test_an_output_in_the_stream_keeps_its_name_and_size():
    body = "e = MatMul(x, w0) d = MatMul(e, big) s = Add(d, e) y = LayerNormalization(s, gain)"
    source = model_of(body, "float[N, 5, 40] y, float[N, 5, 40] e")
    model, changed = rescaled_in_fp32(source)
    assert "e/rescaled" in changed
    assert [output.name for output in model.graph.output] == ["y", "e"]
    assert_same_in_fp32(model, source)


def test_a_tied_weight_is_still_stored_once():
    body = """e = MatMul(x, w0) d = MatMul(x, big) s = Add(d, e) n = LayerNormalization(s, gain)
        y = MatMul(n, twin)"""
    source = model_of(body)
    tied = next(t for t in source.graph.initializer if t.name == "w0")
    with_weights(source, twin=onnx.numpy_helper.to_array(tied).T)
    model, changed = rescaled_in_fp32(source)
    assert changed
    assert sum(len(tensor.dims) == 2 for tensor in model.graph.initializer) == 2
    assert_same_in_fp32(model, source)


def test_branches_that_share_a_weight_are_rescaled_together():
    branch = (
        "{0} () => (float[N, 5, 40] {0}y) {{ {0}d = MatMul(x, big ) {0}s = Add({0}d, e)"
        " {0}y = LayerNormalization({0}s, gain ) }}"
    )
    source = model_of(f"""e = MatMul(x, w0) m = ReduceMax<keepdims=0>(x) c = Greater(m, two)
        y = If<then_branch={branch.format("a")}, else_branch={branch.format("z")}>(c)""")
    model, changed = rescaled_in_fp32(source)
    assert changed
    assert sum(len(tensor.dims) == 2 for tensor in model.graph.initializer) == 2
    for feeds in (FEEDS, {"x": FEEDS["x"] / 10}):
        assert worst_error(run_fp32(model, feeds), run_fp32(source, feeds)) < 1e-6


STEPS = [
    "{y} = Add({a}, {b})", "{y} = Sub({b}, {a})", "{y} = Max({a}, {b}, b)", "{y} = Relu({a})",
    "{y} = MatMul({a}, w{n})", "{y} = Mul({a}, gain)", "{y} = Div({a}, two)", "{y} = Add({a}, b)",
    "{y}t = Tanh({b}) {y} = Mul({a}, {y}t)", "{y} = Clip({a}, two, eps)",
    "{y}c = Greater({a}, two) {y} = Where({y}c, {a}, {b})",
    "{y}t = Transpose(w{n}) {y} = MatMul({a}, {y}t)",
    "{y}m = ReduceMean({a}, last) {y} = Sub({a}, {y}m)",
]  # fmt: skip


def test_random_streams_keep_their_meaning():
    count = 0
    for seed in range(25):
        rng, names, body = random.Random(seed), ["x", "v"], "v = MatMul(x, big)"
        for number in range(5):
            step = rng.choice(STEPS)
            body += " " + step.format(y=f"v{number}", a=names[-1], b=rng.choice(names), n=seed % 3)
            names.append(f"v{number}")
        body += " " + rng.choice(list(NORMS.values())).format(x=names[-1], y="y")
        source = model_of(body, f"float[N, 5, 40] y, float[N, 5, 40] {rng.choice(names[3:])}")
        model, changed = rescaled_in_fp32(source)
        assert_same_in_fp32(model, source)
        count += bool(changed)
    assert count >= 10


def test_a_plan_repeats_the_rescaling_without_data(tmp_path):
    result, path = convert(blocks(), data=FEEDS), tmp_path / "plan.json"
    result.save_plan(path)
    assert convert(blocks(), plan=path).model.graph == result.model.graph
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"rescaled": {}}))
    with pytest.raises(ampc.AmpcError, match="does not fit"):
        convert(blocks(), plan=path)
    path.write_text(json.dumps(saved | {"rescaled": {"d": 0.5}}))
    with pytest.raises(ampc.AmpcError, match="whole number"):
        convert(blocks(), plan=path)


def test_a_plan_made_without_rescaling_still_applies(tmp_path):
    passes = [{"name": "calibrate", "data": FEEDS}, "fuse", "classify", "place", "cast"]
    ampc.run_passes(blocks(), passes).save_plan(tmp_path / "plan.json")
    result = convert(blocks(), plan=tmp_path / "plan.json", data=FEEDS)
    assert decisions(result)["d"] == ("float32", "overflow")


def test_a_rescaled_tensor_is_kept_in_fp32_by_its_old_name():
    result = convert(blocks(), data=FEEDS, op_lists=ampc.OpLists(fp32_tensors=["d"]))
    causes = {row.result: row.cause for row in result.report.nodes}
    assert causes["d/rescaled"] == "user"
