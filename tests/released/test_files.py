"""Files that a release stored open whole, and do what they did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import ampc
from ampc.graph import ops
from tests.conversion.judging import TOLERANCE, convert, judged_error, run_fp32
from tests.helpers import CASES, relative_error

pytestmark = pytest.mark.usefixtures("release")
steps = pytest.mark.parametrize("name", ["encoder-o1", "encoder-o2", "convnet-o2", "convnet-bf16"])
conversions = pytest.mark.parametrize("name", ["checked", "unchecked", "bf16"])
FEEDS = "encoder.feeds.npz"


@pytest.fixture
def succeed(cli):
    def run(*arguments):
        done = cli(*arguments)
        assert done.status == 0, done.stdout + done.stderr
        return done

    return run


def source(name, suffix):
    return name.split("-")[0] + suffix


def read_log(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def train_as_then(succeed, name, step, resume):
    """Trains up to step 12, and holds the log to the one that the release wrote."""
    if resume:
        Path("run").mkdir()
        shutil.copy(f"{name}.checkpoint.safetensors", "run/checkpoint.safetensors")
        shutil.copy(f"{name}.jsonl", "log.jsonl")
    data = source(name, ".npz")
    command = ["train", step, "--config", "train.toml", "--data", data, "--eval-data", data]
    command += ["--steps", 12, "--device", "cpu", "--checkpoint", "run", "--log", "log.jsonl"]
    succeed(*command, "--report", "run.html", "--export", "trained.onnx")
    now, then = read_log("log.jsonl"), read_log(f"{name}.later.jsonl")
    if resume:
        assert now[:8] == read_log(f"{name}.jsonl")
    for line, old in zip(now, then, strict=True):
        old.pop("eval_accuracy", None)  # one of 16 rows may tip over
        slack = 3e-2 if "bf16" in name else 5e-3
        assert {key: line[key] for key in old} == pytest.approx(old, rel=slack)


@steps
@pytest.mark.parametrize("resume", [False, True], ids=["fresh", "resumed"])
def test_an_old_step_trains_and_exports(name, resume, succeed):
    train_as_then(succeed, name, f"{name}.step.onnx", resume)
    batch = dict(np.load(source(name, ".npz")))
    labels = batch.pop("labels")
    logits = run_fp32(onnx.load("trained.onnx"), batch)["logits"]
    accuracy = read_log(f"{name}.later.jsonl")[-1]["eval_accuracy"]
    assert np.mean(logits.argmax(1) == labels) == pytest.approx(accuracy, abs=1 / 16)


@steps
def test_old_settings_compile_a_step_in_which_the_old_checkpoint_resumes(name, succeed):
    succeed("compile", source(name, ".onnx"), "-o", "new.onnx", "--config", f"{name}.settings.toml")
    stored = load_file(f"{name}.checkpoint.safetensors")
    trainer = ampc.Trainer("new.onnx", "cpu")
    trainer.load(f"{name}.checkpoint.safetensors")
    trainer.save("again.safetensors")
    again = load_file("again.safetensors")
    assert all(np.array_equal(again[key], array) for key, array in stored.items())
    train_as_then(succeed, name, "new.onnx", resume=True)


@steps
def test_an_old_pipeline_compiles_a_step_that_trains_as_then(name, succeed):
    model = source(name, ".onnx")
    succeed("run-passes", model, "-o", "new.onnx", "--passes", f"{name}.pipeline.toml")
    train_as_then(succeed, name, "new.onnx", resume=False)


@steps
def test_an_old_step_accumulates_and_gives_its_gradients(name, succeed):
    succeed("explain", f"{name}.step.onnx")
    batch = dict(np.load(source(name, ".npz")))
    whole, halves = (ampc.Trainer(f"{name}.step.onnx", "cpu") for _ in range(2))
    gradients = whole.gradients(batch)
    assert all(gradients[key].shape == array.shape for key, array in whole.parameters().items())
    assert halves.step([batch, batch]).loss == pytest.approx(whole.step(batch).loss)
    assert relative_error(halves.parameters(), whole.parameters()) < 1e-5


def products(model):
    """The type of each matrix product's result, in order."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(model)).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return [types[node.output[0]] for node in graph.node if node.op_type in ops.HEAVY]


@conversions
@pytest.mark.parametrize("way", ["pipeline", "plan", "record"])
def test_an_old_conversion_is_made_again(name, way, succeed):
    old, dtype = f"{name}.low.onnx", "bfloat16" if name == "bf16" else "float16"
    command = {
        "pipeline": ["run-passes", "encoder.onnx", "--passes", f"{name}.pipeline.toml"],
        "plan": ["convert", "encoder.onnx", "--plan", f"{name}.plan.json"],
        "record": ["convert", old, "--dtype", dtype, "--level", record(old)["level"]],
    }[way]
    succeed(*command, "-o", "new.onnx")
    if way == "pipeline":  # it may fuse some of them now
        assert set(products("new.onnx")) == set(products(old))
    else:
        assert products("new.onnx") == products(old)
    assert onnx.load("new.onnx").graph.output[0].type == onnx.load(old).graph.output[0].type
    feeds = dict(np.load(FEEDS))
    expected = run_fp32(onnx.load("encoder.onnx"), feeds)
    assert judged_error(onnx.load("new.onnx"), feeds, expected) <= TOLERANCE[dtype]


def record(model):
    metadata = {entry.key: entry.value for entry in onnx.load(model).metadata_props}
    return json.loads(metadata["ampc.precision"])


def test_an_old_record_gives_its_reasons(succeed):
    (entry,) = [entry for entry in record("checked.low.onnx")["fp32"] if entry["cause"] == "user"]
    assert entry["detail"] in succeed("explain", "checked.low.onnx", "--node", "*logits*").stdout


def test_the_old_plan_of_each_case_is_applied(tmp_path):
    faults = []
    for name, plan in json.loads(Path("plans_of_cases.json").read_text()).items():
        Path("plan.json").write_text(json.dumps(plan))
        try:
            result = convert(
                CASES / name / "model.onnx", plan="plan.json", data=CASES / name / "feeds.npz"
            )
        except ampc.AmpcError as error:
            faults.append(f"{name}: {error}")
            continue
        result.save_plan("applied.json")
        applied = json.loads(Path("applied.json").read_text())["nodes"]
        now = {(node["result"], node["op"]): node["precision"] for node in applied}
        for node in plan["nodes"]:
            # A rewrite may have replaced a light node since.
            absent = None if node["op"] in ops.HEAVY else node["precision"]
            if now.get((node["result"], node["op"]), absent) != node["precision"]:
                faults.append(f"{name}: {node['result']} is no longer {node['precision']}")
        faults += [f"{name}: the error is {result.report.error}"] * (not result.report.passed)
    assert not faults, "\n".join(faults)


def test_an_old_suite_is_held_to_its_old_baseline(cli):
    done = cli("regress", "suite.toml")
    assert done.status == 0, done.stdout + done.stderr
    baseline = json.loads(Path("suite.baseline.json").read_text())
    baseline["models"]["trained"]["losses"][-1] *= 1.1
    Path("suite.baseline.json").write_text(json.dumps(baseline))
    assert cli("regress", "suite.toml", "--only", "trained").status == 1
