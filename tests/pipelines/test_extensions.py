import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import ampc
from ampc.api.extend import _load_entry_points, load_plugins
from models import samples
from tests.helpers import ROOT, parse

PASSES, CONV = ROOT / "passes", samples.FOLDER / "conv.onnx"


def test_the_onnx_ir_example(cli, tmp_path):
    out, plugin = tmp_path / "out.onnx", ("--plugin", PASSES / "remove_dropout.py")
    command = ("run-passes", samples.FOLDER / "mlp.onnx", "-o", out, *plugin, "--json")
    assert "Dropout" not in cli(*command, "--passes", "remove-dropout,cast,clean").json["ops"]
    elsewhere = ("--passes", "remove-dropout", "--set", "remove-dropout.nodes=head/*")
    assert "Dropout" in cli(*command, *elsewhere).json["ops"]
    assert "Turn Dropout into Identity" in cli("run-passes", "--list", *plugin).stdout


def test_the_graphsurgeon_example_from_a_pipeline_file(tmp_path):
    (tmp_path / "mine.py").write_text((PASSES / "scale_input.py").read_text())
    text = 'plugins = ["mine.py"]\npasses = [{ name = "scale-input", divisor = 16 }]'
    (tmp_path / "p.toml").write_text(text)
    scaled, image = ampc.run_passes(CONV, tmp_path / "p.toml").model, samples.feeds("conv")["image"]
    np.testing.assert_array_equal(
        ReferenceEvaluator(scaled).run(None, {"image": 16 * image}),
        ReferenceEvaluator(samples.conv()).run(None, {"image": image}),
    )


def test_the_safety_rule_example(cli, tmp_path):
    command = ("convert", CONV, "-o", tmp_path / "out.onnx", "--json", "--dtype")
    assert cli(*command, "bf16").json["ops"]["Add"] == {"bfloat16": 1}
    plugin = ("--plugin", PASSES / "keep_wide_logits.py")
    found = cli(*command, "bf16", *plugin).json
    assert (found["ops"]["Add"], found["fp32_causes"]["wide-logits"]) == ({"float32": 1}, 2)
    assert "wide-logits" not in cli(*command, "fp16", *plugin).json["fp32_causes"]


def test_the_gradient_rule_example(cli, tmp_path):
    text = """g (float[2] x) => (float loss) <float[2] w = {1.25, 100}> {
        product = Mul(x, w)  rounded = Round(product)  loss = ReduceSum<keepdims = 0>(rounded)
    }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    flags = ("--level", "O0", "--train", "w", "--plugin", PASSES / "straight_through.py")
    assert cli("compile", tmp_path / "m.onnx", "-o", tmp_path / "s.onnx", *flags).status == 0
    gradient = ampc.Trainer(tmp_path / "s.onnx").gradients({"x": np.float32([3, 2])})["w"]
    assert gradient.tolist() == [3, 0]


def test_a_pass_may_return_a_new_model():
    @ampc.ir_pass("swap")
    def swap(model):
        return ir.from_proto(samples.add_weight())

    assert list(ampc.run_passes(CONV, "swap").report.ops) == ["Add"]


def raises(model):
    raise KeyError("oops")


def mistypes(model):
    model.graph.node("relu").replace_input_with(0, ir.Value(name="nowhere"))


@pytest.mark.parametrize(
    ("body", "message"),
    [(raises, "pass 'mine' failed: KeyError: 'oops'"), (mistypes, "pass 'mine' left the graph")],
)
def test_a_failure_names_the_pass(cli, tmp_path, body, message):
    ampc.ir_pass("mine")(body)
    outcome = cli("run-passes", CONV, "-o", tmp_path / "out.onnx", "--passes", "mine,cast")
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_failure_names_the_rule():
    ampc.safety_rule("mine")(raises)
    with pytest.raises(ampc.AmpcError, match="safety rule 'mine' failed on 'conv': KeyError"):
        ampc.convert(CONV, probe=False)


@pytest.mark.parametrize("name", ["cast", "Select_Masks", "all", "a,b", "", raises])
def test_a_pass_needs_a_name_of_its_own(name):
    with pytest.raises(ampc.AmpcError, match="name"):
        ampc.ir_pass(name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", "at line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "at line 1: SystemExit"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_plugin_that_fails_to_load(cli, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    outcome = cli("convert", CONV, "-o", tmp_path / "out.onnx", "--plugin", tmp_path / "mine.py")
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(name, source):
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ampc.plugins]\n{name} = {name}\n")
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        _load_entry_points.cache_clear()

    return package


def test_entry_points(install):
    install("ampc_installed", (PASSES / "remove_dropout.py").read_text())
    assert "Dropout" not in ampc.run_passes(samples.mlp(), ["remove-dropout"]).report.ops
    install("ampc_broken", "import nothing_of_this_name")
    with pytest.raises(ampc.AmpcError, match="plugin ampc_broken failed to load"):
        load_plugins()
