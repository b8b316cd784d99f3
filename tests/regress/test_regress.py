import codecs
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from ampc.precision import classify
from models import samples
from tests.helpers import ROOT, parse

CONVERSION = """
[[models]]
model = "conv.onnx"
data = "conv.npz"
"""
STEP = """
[[models]]
name = "step"
model = "conv.onnx"
data = "conv.npz"
loss = "cross_entropy:logits"
steps = 5
"""


class Project:
    """A suite in a folder of its own, away from the working directory."""

    def __init__(self, cli, folder):
        self.cli, self.folder = cli, folder
        self.suite, self.baseline = folder / "suite.toml", folder / "suite.baseline.json"
        folder.mkdir()
        for name in ("conv.onnx", "conv.npz"):
            shutil.copy(samples.FOLDER / name, folder)

    def run(self, text, *flags):
        self.suite.write_text(text, encoding="utf-8")
        return self.cli("regress", self.suite, *flags)

    def record(self, text):
        outcome = self.run(text, "--update")
        assert outcome.status == 0, outcome
        return self.recorded()

    def recorded(self):
        return json.loads(self.baseline.read_text(encoding="utf-8"))["models"]

    def rewrite(self, models):
        self.baseline.write_text(json.dumps({"format": 1, "models": models}))


@pytest.fixture
def project(cli, tmp_path):
    return Project(cli, tmp_path / "mes modèles")


def test_a_recorded_suite_passes_wherever_it_lies(cli, project, tmp_path):
    recorded = project.record(CONVERSION + STEP)
    assert recorded["conv"]["ops"]["Conv"] == {"float16": 1}
    assert 0 < recorded["conv"]["error"] < 1e-2
    assert recorded["step"]["losses"][-1] < recorded["step"]["losses"][0]
    moved = shutil.copytree(project.folder, tmp_path / ("elsewhere" * 20))
    found = cli("regress", moved / "suite.toml", "--json")
    assert (found.status, found.json["passed"], found.json["emulated"]) == (0, True, True)
    cli("regress", moved / "suite.toml", "--update")
    assert (moved / project.baseline.name).read_bytes() == project.baseline.read_bytes()


def test_a_broken_op_list_in_the_suite_is_pointed_at(project, tmp_path):
    project.record(CONVERSION + STEP)
    broken = '[defaults]\nop_lists = { fp32 = ["MatMul"] }' + CONVERSION + STEP
    xml, markdown = tmp_path / "out" / "junit.xml", tmp_path / "summary.md"
    outcome = project.run(broken, "--junit", xml, "--markdown", markdown)
    assert outcome.status == 1
    why = "fc/matmul is float32 for user: MatMul was moved to the fp32 list"
    line = f"MatMul: 1 float16 -> 1 float32 ({why})"
    assert outcome.stdout.splitlines()[1].strip() == line
    suite = ElementTree.parse(xml).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["2", "2", "0"]
    assert suite.find("testcase[@name='conv']/failure").get("message") == line
    assert f"| MatMul | 1 float16 | 1 float32 | yes | {why} |" in markdown.read_text()


def test_a_broken_default_list_is_pointed_at(project, monkeypatch):
    suite = CONVERSION + 'level = "O1"'
    project.record(suite)
    lists = classify.default_lists("float16") | {"Softmax": "low"}
    monkeypatch.setattr(classify, "default_lists", lambda _: lists)
    outcome = project.run(suite)
    assert outcome.status == 1
    assert (
        "Softmax: 1 float32 -> 1 float16 (softmax is float16 for list: Softmax is on the low list; "
        "it was float32 for list)"
    ) in outcome.stdout


@pytest.mark.parametrize(
    ("key", "factor", "slack", "status", "message"),
    [
        ("error", 0.8, "", 0, "1 passed"),
        ("error", 0.1, "", 1, "it may reach"),
        ("error", 0.1, "error = 5", 0, "1 passed"),
        ("error", 10, "", 0, "note: error"),
        ("size", 0.99, "", 0, "1 passed"),
        ("size", 0.9, "", 1, "it may grow by 2%"),
        ("size", 2, "", 0, "note: size"),
        ("casts", 0, "", 1, "casts: 0 -> 2"),
        ("casts", 0, "ops = 2", 0, "note: casts"),
    ],
)
def test_slack(project, key, factor, slack, status, message):
    recorded = project.record(CONVERSION)
    own = recorded["conv"]
    own[key] = type(own[key])(own[key] * factor)
    project.rewrite(recorded)
    outcome = project.run(CONVERSION + f"slack = {{ {slack} }}")
    assert (outcome.status, message in outcome.stdout) == (status, True), outcome.stdout


def test_the_loss_curve_is_held(project):
    recorded = project.record(STEP)
    recorded["step"]["losses"] = [1.01 * loss for loss in recorded["step"]["losses"]]
    project.rewrite(recorded)
    assert project.run(STEP).status == 0
    for change, message in [
        ('optimizer = { kind = "adamw", learning_rate = 0.02 }', "loss at step 2:"),
        ("init_loss_scaling = 4e6", "skipped steps: 0 ->"),
    ]:
        outcome = project.run(STEP + change)
        assert (outcome.status, message in outcome.stdout) == (1, True), outcome.stdout
    assert "steps: 5 -> 4" in project.run(STEP.replace("steps = 5", "steps = 4")).stdout


def test_losing_the_check_or_changing_settings_fails(project):
    plain = '[[models]]\nmodel = "conv.onnx"\n'
    project.record(plain)
    for change, message in [("probe = false", "-> unchecked"), ('target = "onnx"', "settings:")]:
        outcome = project.run(plain + change)
        assert (outcome.status, message in outcome.stdout) == (1, True), outcome.stdout


def test_a_missing_baseline_fails(project):
    outcome = project.run(CONVERSION)
    assert (outcome.status, "--update" in outcome.stdout) == (1, True)
    assert not project.baseline.exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (STEP.replace("conv.onnx", "gone.onnx"), "gone.onnx does not exist"),
        (STEP.replace(":logits", ":logit"), "did you mean 'logits'"),
        (STEP + "init_loss_scaling = 1e30", "all 5 steps were skipped"),
        (STEP + 'level = "O0"\noptimizer = { kind = "sgd", learning_rate = 1e30 }', "loss is nan"),
        (
            CONVERSION + 'name = "step"\ntolerance = 1e-6\nop_lists = { low = ["Conv"] }',
            "above the tolerance of 1e-06",
        ),
    ],
    ids=range(5),
)
def test_a_broken_result_fails_and_is_never_recorded(project, tmp_path, entry, message):
    outcome = project.run(entry + CONVERSION, "--update", "--junit", tmp_path / "junit.xml")
    assert (outcome.status, message in outcome.stdout) == (1, True), outcome.stdout
    assert list(project.recorded()) == ["conv"]
    assert message in ElementTree.parse(tmp_path / "junit.xml").find(".//error").text


def test_a_model_that_cannot_be_run_passes_only_if_the_suite_says_so(project):
    model = parse("g (float[2] x) => (float[2] y) { y = custom.Mine(x) }")
    onnx.save(model, project.folder / "custom.onnx")
    suite = '[[models]]\nmodel = "custom.onnx"\n'
    outcome = project.run(suite, "--update")
    assert (outcome.status, "could not be measured" in outcome.stdout) == (1, True)
    assert "error" not in project.record(suite + "probe = false")["custom"]


def test_an_invalid_result_is_broken(project, monkeypatch):
    from ampc.api.result import Result

    def save_invalid(result, path):
        model = result.model
        model.graph.node[0].input[0] = "nowhere"
        onnx.save(model, path)

    before = project.record(CONVERSION)
    monkeypatch.setattr(Result, "save", save_invalid)
    outcome = project.run(CONVERSION, "--update")
    assert (outcome.status, "checker refuses the result" in outcome.stdout) == (1, True)
    assert project.recorded() == before


def test_only_keeps_the_other_entries(project):
    suite = CONVERSION + "".join(f'{CONVERSION}name = "{name}"' for name in ("other", "old"))
    before = project.record(suite)
    changed = '[defaults]\ndtype = "bf16"' + suite.rpartition("\n[[models]]")[0]
    outcome = project.run(changed, "--update", "--only", "oth*")
    assert "'old', which the suite no longer lists" in outcome.stderr
    after = project.recorded()
    assert [name for name in before if after[name] != before[name]] == ["other"]
    assert [project.run(changed, "--only", name).status for name in ("other", "conv")] == [0, 1]
    assert "did you mean 'other'" in project.run(changed, "--only", "ohter").stderr
    assert list(project.record(changed)) == ["conv", "other"]


def test_defaults_pipelines_and_files_as_people_save_them(cli, project):
    shutil.copy(ROOT / "passes" / "convert.toml", project.folder / "à nous.toml")
    text = f"""baseline = "réf/base line.json"
        [defaults]
        dtype = "FP16"
        level = "o2"
        steps = 3
        op_lists = {{ fp32 = ["Conv"] }}
        {CONVERSION}op_lists = {{ fp32_nodes = ["softmax"] }}
        {CONVERSION}name = "piped"\npipeline = "à nous.toml"\ndtype = "bf16"
    """
    project.suite.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert cli("regress", project.suite, "--update").status == 0
    baseline = project.folder / "réf" / "base line.json"
    baseline.write_bytes(codecs.BOM_UTF8 + baseline.read_bytes().replace(b"\n", b"\r\n"))
    found = cli("regress", project.suite, "--json")
    conv, piped = (model["snapshot"]["ops"] for model in found.json["models"])
    assert (found.status, conv["Conv"], conv["Softmax"]) == (0, {"float32": 1}, {"float32": 1})
    assert piped["MatMul"] == {"bfloat16": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[model]]", "did you mean 'models'"),
        ("models = []", "lists no models"),
        ("format = 2" + CONVERSION, "upgrade ampc"),
        ("[defaults]\nlevle = 'O1'" + CONVERSION, "did you mean 'level'"),
        (CONVERSION + "tolerence = 1", "did you mean 'tolerance'"),
        (CONVERSION + "op_lists = { fp32 = ['Sofmax'] }", "did you mean 'Softmax'"),
        (CONVERSION + "slack = { eror = 1 }", "did you mean 'error'"),
        (CONVERSION + "slack = { error = nan }", "slack.error must be"),
        (CONVERSION + "keep_opset = 'no'", "keep_opset must be"),
        (CONVERSION + "steps = 3", "'steps' does not apply to a conversion"),
        (STEP + "keep_opset = true", "'keep_opset' does not apply to a step"),
        (STEP + "batch_size = 0", "batch_size must be"),
        (STEP.replace('"conv.npz"', "[]"), "needs the key 'data'"),
        ("[[models]]\nname = 'a'", "model 'a': it needs the key 'model'"),
        ("[[models]]\nmodel = 3", "model must be a string"),
        (CONVERSION + f"pipeline = '{ROOT}/passes/compile.toml'", "its pipeline makes a step"),
        (CONVERSION * 2, "two models called 'conv'"),
        ("baseline = 'conv.npz'" + CONVERSION, "refusing to write over"),
    ],
    ids=range(18),
)
def test_a_bad_suite_is_refused(project, text, message):
    outcome = project.run(text, "--update")
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome.stderr
    assert not project.baseline.exists()


@pytest.mark.parametrize("damage", [{"error": np.inf}, {"ops": []}, {"size": None}, {"losses": []}])
def test_a_damaged_baseline_is_refused(project, damage):
    project.rewrite({"conv": project.record(CONVERSION)["conv"] | damage})
    outcome = project.run(CONVERSION)
    assert (outcome.status, "is missing or damaged" in outcome.stderr) == (2, True)


def test_no_output_replaces_an_input(project):
    for name in ("suite.toml", "suite.baseline.json", "conv.onnx", "conv.npz"):
        assert project.run(CONVERSION, "--markdown", project.folder / name).status == 2


def test_names_stay_text(project, tmp_path):
    name = "<img src=x> | [a](b) ]]> *é* \x1b"
    model = samples.conv()
    model.graph.node[0].name = name
    onnx.save(model, project.folder / "conv.onnx")
    suite = CONVERSION + f"name = {json.dumps(name)}\n"
    project.record(suite)
    files = ("--junit", tmp_path / "a.xml", "--markdown", tmp_path / "a.md")
    shown = name.replace("\x1b", "\\x1b")
    assert project.run(suite + "op_lists = { fp32 = ['Conv'] }", *files).stdout.count(shown) == 2
    case = ElementTree.parse(tmp_path / "a.xml").find(".//testcase")
    assert case.get("name") == shown and shown in case.find("failure").text
    escaped = r"&lt;img src=x&gt; \| \[a\](b) \]\]&gt; \*é\* \\x1b"
    assert (tmp_path / "a.md").read_text(encoding="utf-8").count(escaped) == 3
