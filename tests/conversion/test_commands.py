"""check, explain, doctor and the command line's manners."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.conversion.judging import normal, with_weights
from tests.helpers import CASES, parse
from tests.null_device import has_real_gpu

CASE = CASES / "rmsnorm_large"
MODEL, FEEDS = CASE / "model.onnx", CASE / "feeds.npz"
without_gpu = pytest.mark.skipif(has_real_gpu(), reason="describes a machine without a GPU")


def test_check_passes_ampcs_result(cli, tmp_path):
    assert cli("convert", MODEL, "-o", tmp_path / "low.onnx", "--dtype", "HALF").status == 0
    outcome = cli("check", MODEL, tmp_path / "low.onnx", "--data", FEEDS, FEEDS, "--json")
    assert (outcome.status, outcome.json["batches"], outcome.json["first_overflow"]) == (0, 2, None)
    assert outcome.json["outputs"][0]["top1_agreement"] == 1


def test_check_names_the_overflow_in_another_converters_result(cli, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(MODEL), keep_io_types=True), tmp_path / "low.onnx")
    outcome = cli("check", MODEL, tmp_path / "low.onnx", "--data", FEEDS, "--device", "cpu")
    assert outcome.status == 1
    assert "emulated" in outcome.stdout
    assert "(Pow)" in next(line for line in outcome.stdout.splitlines() if "to overflow" in line)


def test_check_names_the_first_divergence_and_a_missing_output(cli, tmp_path):
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        a = MatMul(x, w) [second] b = MatMul(a, v) y = Relu(b) }"""
    paths = [tmp_path / f"{name}.onnx" for name in "abc"]
    for path, source, seed in zip(
        paths, (text, text, text.replace("y", "yy")), (1, 2, 1), strict=True
    ):
        onnx.save(with_weights(parse(source), w=(8, 8), v=normal(8, 8, seed=seed)), path)
    outcome = cli("check", paths[0], paths[1], "--json")
    assert (outcome.status, outcome.json["first_divergence"]["name"]) == (1, "second")
    missing = cli("check", paths[0], paths[2])
    assert (missing.status, "has no output 'y'" in missing.stderr) == (2, True)


def test_explain_says_why_before_and_after_converting(cli, tmp_path):
    model, low = CASES / "weights_huge" / "model.onnx", tmp_path / "low.onnx"
    cli("convert", model, "-o", low)
    for path, is_plan in ((model, True), (low, False)):
        report = cli("explain", path, "--json").json
        assert report["planned"] is is_plan
        assert report["ops"]["MatMul"] == {"float16": 1, "float32": 1}
        kept = next(row for row in report["nodes"] if row["op"] == "MatMul")
        (line,) = cli("explain", path, "--node", kept["name"]).stdout.splitlines()
        assert "MatMul in float32" in line
        assert "beyond" in line
    assert cli("explain", model, "--node", "nothing/*").status == 2


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Atan(x) }")
    model.graph.node[0].name = "[bold]a\x1b[2J[/x]"
    onnx.save(model, tmp_path / "model.onnx")
    printed = cli("explain", tmp_path / "model.onnx").stdout
    assert "[bold]a\\x1b[2J[/x]" in printed
    assert "\x1b" not in printed


def test_bad_input_with_json_is_json_too(cli, tmp_path):
    np.savez(tmp_path / "feeds.npz", wrong=normal(2))
    outcome = cli(
        "convert", MODEL, "-o", tmp_path / "o.onnx", "--data", tmp_path / "feeds.npz", "--json"
    )
    assert outcome.status == 2
    assert "'x'" in outcome.json["error"]


@without_gpu
def test_asking_for_cuda_without_a_gpu_says_what_is_missing(cli, tmp_path):
    obstacle = cli("doctor", "--json").json["cuda"]["obstacle"]
    assert obstacle in cli("doctor").stdout
    outcome = cli("convert", MODEL, "-o", tmp_path / "out.onnx", "--device", "cuda")
    assert outcome.status == 2
    assert obstacle in outcome.stderr


def test_help_imports_neither_onnx_nor_its_runtime():
    script = """import sys; from ampc.cli import main
assert main(["--help"]) == 0
assert not {"onnx", "onnxruntime", "numpy"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
