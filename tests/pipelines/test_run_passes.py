import codecs
import shutil

import onnx
import pytest

import ampc
from ampc.passes.registry import BUILT_IN
from models import samples
from tests.helpers import ROOT

CONV, MLP, PASSES = samples.FOLDER / "conv.onnx", samples.FOLDER / "mlp.onnx", ROOT / "passes"
LOSS = "cross_entropy:logits"


@pytest.fixture
def run(cli, tmp_path):
    def run_passes(passes, *flags, model=CONV):
        return cli("run-passes", model, "-o", tmp_path / "out.onnx", "--passes", passes, *flags)

    return run_passes


def test_list_describes_every_pass(cli):
    listed = cli("run-passes", "--list", "--json").json["passes"]
    assert [found["name"] for found in listed] == list(BUILT_IN)
    assert all(found["summary"].endswith(".") for found in listed)
    assert 'placement="optimal"' in cli("run-passes", "--list").stdout


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_pass_runs_alone(run, tmp_path, name):
    model, flags = samples.FOLDER / "digits.onnx", []
    if name == "apply-plan":
        ampc.run_passes(model, "place").save_plan(tmp_path / "plan.json")
        flags = ["--set", f"apply-plan.plan={tmp_path / 'plan.json'}"]
    outcome = run(name, "--json", *flags, model=model)
    assert outcome.status == 0, outcome.stderr
    assert name in [timing["pass"] for timing in outcome.json["timings"]]
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert (tmp_path / "out.safetensors").exists() == (name in ("update", "finish-step"))


def test_what_a_pass_needs_runs_first_and_again_after_a_change():
    report = ampc.run_passes(CONV, [{"name": "classify", "fp32": ["Conv"]}, "clean", "CAST"]).report
    ran = [name for name, _ in report.timings]
    assert ran == ["normalize", "classify", "clean", "classify", "place", "cast"]
    assert (report.ops["Conv"], report.ops["MatMul"]) == ({"float32": 1}, {"float16": 1})


@pytest.mark.parametrize(
    ("file", "settings", "command"),
    [
        ("convert.toml", [], ["convert"]),
        ("convert_without_running.toml", [], ["convert", "--no-probe"]),
        ("compile.toml", ["--set", f"loss.loss={LOSS}"], ["compile", "--loss", LOSS]),
    ],
)
def test_stock_pipelines_are_the_commands(cli, run, tmp_path, file, settings, command):
    own = cli(*command, CONV, "-o", tmp_path / "own.onnx", "--json").json
    stock = run(PASSES / file, *settings, "--json").json
    assert [t["pass"] for t in stock["timings"]] == [t["pass"] for t in own["timings"]]
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "own.onnx").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        "convert --dtype bf16 --level o1 --fp32 Relu --low-io x --data mlp.npz --tolerance 0.1",
        "convert --no-probe --keep-opset --placement follow --fp32-nodes fc2/* --target onnx",
        f"compile --loss {LOSS} --level O2 --optimizer momentum --lr 0.1 --nesterov"
        " --clip-global-norm 1 --weight-decay 1e-4 --freeze fc1.bias --group fc2.* --data mlp.npz",
        f"compile --loss {LOSS} --dtype bf16 --label-smoothing 0.1 --master-grad --no-probe",
    ],
)
def test_a_printed_pipeline_gives_the_same_bytes(cli, run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(samples.FOLDER)
    assert cli(*command.split(), MLP, "-o", tmp_path / "own.onnx").status == 0
    (tmp_path / "p.toml").write_text(cli(*command.split(), MLP, "--print-pipeline").stdout)
    monkeypatch.chdir(tmp_path)
    assert run("p.toml", model=MLP).status == 0
    for own in tmp_path.glob("own.*"):
        assert own.read_bytes() == own.with_stem("out").read_bytes()


@pytest.mark.parametrize("spelling", ["fp16", "FP16", "half", "bf16"])
def test_a_file_as_people_save_it(run, tmp_path, spelling):
    folder = tmp_path / "données d'été"
    folder.mkdir()
    shutil.copy(samples.FOLDER / "conv.npz", folder / "mes entrées.npz")
    text = f"""dtype = "{spelling}"\r\nlevel = "o2"\r
        passes = [{{ name = "calibrate", data = "mes entrées.npz" }}, "cast", "measure"]\r\n"""
    (folder / "p.toml").write_bytes(codecs.BOM_UTF8 + text.encode())
    found = run(folder / "p.toml", "--json").json
    assert (found["dtype"], found["level"]) == ("b" * (spelling == "bf16") + "float16", "O2")
    assert found["check"]["synthetic"] is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pases = ["cast"]', "did you mean 'passes'"),
        ('passes = ["clasify"]', "did you mean 'classify'"),
        ('passes = [{ name = "place", placment = "follow" }]', "did you mean 'placement'"),
        ('passes = [{ name = "classify", fp32 = ["Sofmax"] }]', "did you mean 'Softmax'"),
        ('passes = [{ name = "fuse", keep_opset = "no" }]', "must be true or false"),
        ('passes = [{ placement = "follow" }]', "pass 1 has no name"),
        ('dtype = "flaot16"\npasses = ["cast"]', "did you mean 'float16'"),
        ('format = 2\npasses = ["cast"]', "upgrade ampc"),
        ('plugins = ["gone.py"]\npasses = ["cast"]', "gone.py does not exist"),
        ("passes = []", "lists no passes"),
        ("passes = [", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused(run, tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    outcome = run(tmp_path / "p.toml")
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr
    assert not (tmp_path / "out.onnx").exists()


def test_flags_override_the_file(run):
    flags = ["--set", 'classify.fp32=["Conv"]', "--set", "calibrate.probe=False", "--dtype", "bf16"]
    found = run(PASSES / "convert.toml", *flags, "--json").json
    assert (found["ops"]["Conv"], found["ops"]["MatMul"]) == ({"float32": 1}, {"bfloat16": 1})
    assert found["check"] is None
    assert run("cast", "--device", "cpu").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "placement"], "PASS.OPTION=VALUE"),
        (["--set", "fuse.keep_opset=true"], "which the pipeline does not list"),
        (["--set", "place.placement=best"], "in pass 'place'"),
        (["--dump-after", "fuse"], "which the pipeline does not run"),
        (["--device", "gpu0"], "unknown device"),
    ],
)
def test_bad_flags_are_refused(run, flags, message):
    outcome = run("place,cast", *flags)
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr


def test_the_pipeline_file_is_never_written_over(cli, tmp_path):
    file = shutil.copy(PASSES / "convert.toml", tmp_path)
    assert "refusing" in cli("run-passes", CONV, "-o", file, "--passes", file).stderr


def test_dumps_and_diffs(run):
    model = samples.FOLDER / "loop.onnx"
    whole = run("cast,clean", "--dump-after", "cast", model=model).stdout.splitlines()
    assert [line for line in whole if line.startswith("===")] == ["=== after cast ==="]
    inner = "    product: float16[batch,16] = MatMul(state, fc.weight)  # fc/matmul"
    assert {"input x: float32[batch,16]", "weight trips: int64[] = {3}", inner} <= set(whole)
    assert max(map(len, whole)) < 120

    changes = run("cast", "--diff", "--json", model=model)
    assert changes.json["casts"] == 2
    assert "=== after place ===\nno change\n" in changes.stderr
    assert f"\n+{inner}\n" in changes.stderr and "\n-input x" not in changes.stderr


def test_names_stay_text_in_a_dump(run, tmp_path):
    model = samples.conv()
    model.graph.node[0].name = "[red]\x1b[2J"
    onnx.save(model, tmp_path / "odd.onnx")
    shown = run("normalize", "--dump-after", "all", model=tmp_path / "odd.onnx").stdout
    assert "# [red]\\x1b[2J" in shown
