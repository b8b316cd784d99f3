"""What a conversion says of its result, and what it undoes."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import ampc
from tests.conversion.judging import (
    convert,
    judged_error,
    load_error,
    normal,
    run_fp32,
    with_weights,
)
from tests.helpers import parse

LOAD = """
import sys, onnxruntime
for path in sys.argv[1:]:
    print(path, flush=True)
    onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
"""


def said(report):
    return " ".join(report.warnings)


def conv_then_product(between=""):
    text = f"""g (float[1, 4, H, W] x) => (float[1, 512] y) {{
        {between or "r = Identity(x)"} c = Conv<pads = [1, 1, 1, 1]>(r, k)
        p = GlobalMaxPool(c) f = Flatten(p) y = MatMul(f, v) }}"""
    return with_weights(parse(text), k=(4, 4, 3, 3), v=(4, 512))


@pytest.mark.parametrize(("between", "rows"), [("", 50), ("r = Compress<axis = 2>(x, keep)", 7)])
def test_work_is_counted_at_the_sizes_in_the_data(between, rows):
    model = conv_then_product(between)
    if between:
        model.graph.input.append(onnx.helper.make_tensor_value_info("keep", 9, ["H"]))
    batches = [{"x": normal(1, 4, n, 60), "keep": np.arange(n) < n // 7} for n in (8, 50, 14)]
    report = convert(model, data=batches, op_lists=ampc.OpLists(fp32=["Conv"])).report
    assert report.low_share == pytest.approx(2048 / (2048 + rows * 60 * 4 * 4 * 9))
    assert not report.warnings  # it was asked for


def test_placement_weighs_the_sizes_in_the_data():
    text = """g (float[N, 64] x) => (float[N, 64] y, float[N, 64] z) {
        y = MatMul(x, w) a = Tanh(y) b = Tanh(a) c = Tanh(b) z = Tanh(c) }"""
    model = with_weights(parse(text), w=(64, 64))
    small, large = (convert(model, data={"x": normal(n, 64)}).report for n in (4, 4096))
    assert (small.ops["Tanh"], large.ops["Tanh"]) == ({"float32": 4}, {"float16": 4})


def products(width=256):
    text = f"""g (float[N, {width}] x) => (float[N, {width}] y) {{
        a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }}"""
    return with_weights(parse(text), w=(width, width), v=(width, width))


def test_an_ordinary_model_gets_no_warning_and_says_what_it_needs():
    report = convert(products(1024), data={"x": normal(16, 1024)}).report
    assert not report.warnings
    assert 0.5 < report.cost < 1
    assert "ONNX Runtime 1.18 or newer, for opset 21 and IR version 10" in str(report)


def test_little_lowered_names_the_reason_and_a_flag_that_does_change_it():
    data = {"x": normal(2, 8) * 1e6}
    with pytest.warns(ampc.AmpcWarning, match="only 0.0% .* for overflow.*--dtype bfloat16"):
        ampc.convert(products(8), data=data)
    assert convert(products(8), "bfloat16", data=data).report.low_share == 1
    assert not convert(products(8), level="O0", data=data).report.warnings


def test_little_lowered_names_the_output_that_decided_it():
    text = """g (float[N, 16] x) => (float[N, 200] logits, int64[N] token) {
        logits = MatMul(x, w) token = ArgMax<axis = -1, keepdims = 0>(logits) }"""
    report = convert(with_weights(parse(text), w=(16, 200)), data={"x": normal(3000, 16)}).report
    assert "the output 'token' differs" in said(report)
    assert "--tolerances token=SHARE" in said(report)


def test_a_result_whose_casts_outweigh_its_gain_is_warned_of():
    model = with_weights(
        parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }"), w=(8, 8)
    )
    data = {"x": normal(40000, 8)}
    report = convert(model, data=data).report
    assert report.cost > 1
    assert "no less than its input" in said(report)
    assert "--low-io" in said(report)
    assert convert(model, data=data, low_io=["*"]).report.cost < 1


def test_weights_that_are_inputs_are_noted_and_can_be_folded(tmp_path):
    model = products(8)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, [8, 8]) for n in "wv")
    kept, folded = convert(model), convert(model, fold_weights=True)
    assert any("--fold-weights" in note for note in kept.report.notes)
    assert [value.name for value in kept.model.graph.input] == ["x", "w", "v"]
    assert [value.name for value in folded.model.graph.input] == ["x"]
    assert {t.data_type for t in folded.model.graph.initializer} == {onnx.TensorProto.FLOAT16}
    folded.save_plan(tmp_path / "plan.json")
    assert convert(model, plan=tmp_path / "plan.json").model == folded.model


def chaotic():
    """An RMSNorm, and after it a sine of millions, beside a Gelu that harms nothing."""
    text = """g (float[N, 32] x) => (float[N, 32] y, float[N, 32] z) {
        h = MatMul(x, w) p = Pow(h, two) v = ReduceMean(p, last) e = Add(v, eps) q = Sqrt(e)
        n = Div(h, q) k = MatMul(n, w) t = Mul(k, big) s = Sin(t) y = MatMul(s, w)
        a = Div(x, root) f = Erf(a) o = Add(f, one) m = Mul(x, o) z = Div(m, two) }"""
    numbers = {"one": 1.0, "two": 2.0, "eps": 1e-5, "big": 3e6, "root": 2**0.5}
    return with_weights(parse(text), w=(32, 32), last=np.array([-1]), **numbers)


def test_only_the_rewrite_that_breaks_the_check_is_undone(tmp_path):
    model, feeds = chaotic(), {"x": normal(16, 32)}
    lists = ampc.OpLists(fp32_tensors=["z"])
    result = convert(model, data=iter([feeds]), validate=iter([feeds]), op_lists=lists)
    report = result.report
    assert (report.passed, report.check.validation.batches) == (True, 1)
    assert "undid the rewrite 'rms-norm'" in said(report)
    assert "fp32 differs from itself" in said(report)
    assert "RMSNormalization" not in report.ops
    assert [row.cause for row in report.nodes if row.op == "Gelu"] == ["user"]
    assert judged_error(result.model, feeds, run_fp32(model, feeds)) < 1e-2
    result.save_plan(tmp_path / "plan.json")
    assert convert(model, plan=tmp_path / "plan.json").model == result.model


def test_a_metric_that_fp32_cannot_meet_is_not_answered_with_advice_to_use_one():
    def largest(reference, outputs, feeds):
        return float(np.abs(reference["y"] - outputs["y"]).max())

    report = convert(chaotic(), data={"x": normal(16, 32)}, metric=largest, max_trials=1).report
    assert "'largest()' moves by" in said(report)
    assert "--metric" not in said(report)


def test_a_failure_is_not_blamed_on_sensitivity_or_a_rewrite_without_cause():
    lists = ampc.OpLists(low=["MatMul"])
    report = convert(products(8), data={"x": normal(4, 8)}, tolerance=1e-5, op_lists=lists).report
    assert not report.passed
    assert said(report) == "what --low names is never returned to fp32; try without 'MatMul'"


def transposed_products():
    for opset, dims in ((11, "4, 32, 32"), (11, "T, N, 32"), (17, "4, 32, 32"), (17, "T, N, 32")):
        for perm, lists in (("1, 0, 2", None), ("1, 0, 2", ["y"]), ("1, 2, 0", None)):
            rows = 4 if perm == "1, 2, 0" else 32
            text = f"""g (float[{dims}] x) => (float[A, B, 8] y) {{
                a = MatMul(x, w) h = Tanh(a) r = Reshape(h, same)
                b = Transpose<perm = [{perm}]>(r) y = MatMul(b, v) }}"""
            model = with_weights(parse(text, opset), w=(32, 32), v=(rows, 8), same=[0, 0, -1])
            op_lists = ampc.OpLists(low=["Reshape", "Transpose"], fp32_tensors=lists or ())
            yield model, convert(model, op_lists=op_lists, probe=False)


def test_a_transposed_batch_does_not_crash_a_stock_session(tmp_path):
    feeds, paths = {"x": normal(4, 32, 32)}, []
    for model, result in transposed_products():
        paths.append(tmp_path / f"{len(paths)}.onnx")
        result.save(paths[-1])
        assert judged_error(result.model, feeds, run_fp32(model, feeds)) < 1e-2
    done = subprocess.run([sys.executable, "-c", LOAD, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "RandomUniform<shape = [4]>()",
        "RandomNormalLike<dtype = 1>(ids)",
        "EyeLike<dtype = 1>(ids)",
        "HannWindow(n)",
        "MelWeightMatrix(n, six, n, low, high)",
    ],
)
def test_floats_that_are_made_from_none_still_load_on_the_cpu(source):
    model = parse(f"""g (float[4, 4] x, int64[4, 4] ids, int64 n) => (float[4, 4] y)
        <int64 six = {{6}}, float low = {{0}}, float high = {{1}}> {{
        r = {source} h = MatMul(x, x) a = Add(h, r) y = MatMul(a, a) }}""")
    result = convert(model, target="onnx", probe=False)
    assert load_error(result.model, "CPUExecutionProvider") is None
    assert result.report.low_share == 1


def test_every_file_that_is_written_is_named(cli, tmp_path):
    source, folder = tmp_path / "in.onnx", tmp_path / "out"
    folder.mkdir()
    onnx.save(products(), source, save_as_external_data=True, location="in.data")
    words = ("convert", source, "-o", folder / "m.onnx", "--save-plan", folder / "p.json")
    line = cli(*words, "--no-probe").stdout.splitlines()[-1]
    files = sorted(map(str, folder.iterdir()))
    assert len(files) == 3
    assert sorted(line.removeprefix("wrote").strip().split(", ")) == files
    assert sorted(cli(*words, "--no-probe", "--json").json["files"]) == files
