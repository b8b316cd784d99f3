"""``max_opset`` bounds the opset and the IR version, for an older runtime."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import ampc
from tests.conversion.judging import convert, judged_error, normal, run_fp32, worst_error
from tests.helpers import CASES, TRAINING_GRAPHS, case_names, parse
from tests.targets.networks import attending

TRANSFORMER = TRAINING_GRAPHS / "ort_training/transformer/forward.onnx"
HEAD = """g (float[N,5,8] x, float[8] w, float[2,4,3,3] image, float[2,3,3,2] grid) => (float[] y)
    <int64[1] last = {-1}, int64[2] some = {0, 2}, float[4] four = {1, 2, 3, 4},
     int64[2] sides = {1, 1}, int64[3] same = {-1, 8, 5}, int64[6] pads = {0, 0, 1, 0, 0, 1}>"""
FEEDS = {
    "x": normal(3, 5, 8), "w": normal(8), "image": normal(2, 4, 3, 3), "grid": normal(2, 3, 3, 2),
}  # fmt: skip
LOWERED = [
    "y = Gelu(x)",
    'y = Gelu<approximate="tanh">(x)',
    "y = Mish(x)",
    "y = HardSwish(x)",
    "y = RMSNormalization(x, w)",
    "y = LayerNormalization(x, w, w)",
    "y = GroupNormalization<num_groups=2>(image, four, four)",
    "y = Attention(image, image, image)",
    "y = ReduceMean<keepdims=0>(x, some)",
    "y = ReduceMax(x)",
    "a, b, y = Split<axis=1, num_outputs=3>(x)",
    "a, y = Split<num_outputs=2>(x)",
    "s = Shape<start=1>(x) y = Expand(w, s)",
    "y = Reshape<allowzero=1>(x, same)",
    'y = GridSample<mode="linear">(image, grid)',
    "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(image)",
    "y = Cast<to=1, saturate=1>(x)",
]


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def op_types(model):
    return {node.op_type for node in model.graph.node}


def transformer_feeds():
    with np.load(TRANSFORMER.with_name("reference.npz")) as stored:
        names = [value.name for value in onnx.load(TRANSFORMER).graph.input]
        return {name: stored[f"feed/{name}"] for name in names}


def lowered(body, opset):
    source = parse(f"{HEAD} {{ {body} }}", 23)
    return source, ampc.run_passes(source, [{"name": "normalize", "max_opset": opset}]).model


@pytest.mark.parametrize("body", LOWERED)
def test_a_newer_model_keeps_its_meaning(body):
    for opset, ir_version in ((17, 8), (16 if "Grid" in body else 14, None)):
        source, model = lowered(body, opset)
        assert opset_of(model) == opset and model.ir_version <= (ir_version or 8)
        assert worst_error(run_fp32(model, FEEDS), run_fp32(source, FEEDS)) < 1e-5


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ('y = Pad<mode="wrap">(x, pads)', 17, "its mode cannot be 'wrap'"),
        ('y = Pad(x, sides, "", last)', 17, "at most 3 operands"),
        ("y = ReduceMean<noop_with_empty_axes=1>(x)", 17, "no attribute noop_with_empty_axes"),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(image)", 17, "dilations"),
        ("y = GridSample(image, grid)", 15, "no such op"),
        ("y = Relu(x)", 11, "lowers none below 13"),
        ("y = Relu(x)", 0, "at least 7"),
    ],
)
def test_what_has_no_older_form_is_refused(body, opset, words):
    with pytest.raises(ampc.AmpcError, match=words):
        lowered(body, opset)


def test_fusion_does_its_best_within_the_bound(tmp_path):
    source = onnx.load(CASES / "rmsnorm_large/model.onnx")
    assert opset_of(convert(source).model) == 23
    result = convert(source, max_opset=20)
    assert opset_of(result.model) <= 20 and result.model.ir_version <= 9
    result.save_plan(tmp_path / "plan.json")
    assert convert(source, plan=tmp_path / "plan.json").model.graph == result.model.graph

    old = ampc.run_passes(TRANSFORMER, [{"name": "normalize", "max_opset": 14}]).model
    assert "LayerNormalization" not in op_types(old)
    old.ir_version = 10
    assert opset_of(convert(old, max_opset=16, probe=False).model) == 14
    model = convert(old, max_opset=17, probe=False).model
    assert (opset_of(model), model.ir_version, len(model.opset_import)) == (17, 8, 1)
    assert "LayerNormalization" in op_types(model)


def test_an_older_runtime_is_not_given_its_own_attention():
    source, _ = attending(16)
    newest, bounded = (convert(source, max_opset=bound, probe=False) for bound in (None, 22))
    assert "com.microsoft" in {node.domain for node in newest.model.graph.node}
    assert newest.report.needs.startswith("ONNX Runtime 1.23 or newer")
    assert {node.domain for node in bounded.model.graph.node} == {""}


def test_bfloat16_says_what_the_bound_costs():
    result = convert(Path("models/conv.onnx"), "bfloat16", max_opset=17, probe=False)
    assert opset_of(result.model) <= 17
    assert any("need opset 22, and max_opset is 17" in text for text in result.report.warnings)


def test_a_step_is_bounded_or_refused():
    forward = TRAINING_GRAPHS / "ort_training/conv/forward.onnx"
    amp = ampc.decorate(ampc.optim.SGD(0.1), level="O0")
    with pytest.raises(ampc.AmpcError, match="a step needs opset 21, and max_opset is 17"):
        amp.minimize(forward, "cross_entropy:logits", max_opset=17)
    with pytest.warns(ampc.AmpcWarning):
        step = ampc.decorate(ampc.optim.SGD(0.1), dtype="bfloat16").minimize(
            forward, "cross_entropy:logits", max_opset=21, probe=False
        )
    assert (step.model.opset_imports[""], step.model.ir_version) == (21, 10)


@pytest.mark.slow
def test_models_load_and_are_right_in_the_first_runtime_of_opset_17(tmp_path):
    python = os.environ.get("AMPC_OLD_PYTHON")
    if not python:
        pytest.skip("AMPC_OLD_PYTHON names no Python with ONNX Runtime 1.12; .ci/run installs one")
    models = {
        f"op{index}": (parse(f"{HEAD} {{ {body} }}", 23), FEEDS)
        for index, body in enumerate(LOWERED)
    }
    models["transformer"] = (onnx.load(TRANSFORMER), transformer_feeds())
    for name in case_names():
        with np.load(CASES / name / "feeds.npz") as feeds:
            models[name] = (onnx.load(CASES / name / "model.onnx"), dict(feeds))
    expected = {}
    for name, (source, feeds) in models.items():
        (tmp_path / name).mkdir()
        result = ampc.convert(source, max_opset=17, data=feeds)
        result.save(tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "feeds.npz", **feeds)
        expected[name] = run_fp32(source, feeds)
        # The old runtime's CPU provider hides overflow, as the new one's does.
        if name == "transformer":
            assert judged_error(result.model, feeds, expected[name]) < 1e-2
    script = Path(__file__).with_name("on_old_runtime.py")
    command = [python, "-I", script, *(tmp_path / name for name in models)]
    assert subprocess.check_output(command, text=True).startswith("1.12.")
    errors = {path.parent.name: path.read_text() for path in tmp_path.glob("*/error.txt")}
    for name in models.keys() - errors.keys():
        with np.load(tmp_path / name / "outputs.npz") as outputs:
            if not (error := worst_error(outputs, expected[name])) < 1e-2:
                errors[name] = error
    assert "MatMulNBits" in errors.pop("int4_fused_residual")  # the model's own op, and a later one
    assert errors == {}
