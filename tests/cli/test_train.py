import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import ampc
from ampc.api.trainer import Trainer
from tests.helpers import parse
from tests.runtime.steps import batch, compiled, normalized, plain_mlp, rows_of

CHECKPOINT = "run/checkpoint.safetensors"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled(normalized(), level="O2", init_loss_scaling=2**19).save("step.onnx")
    np.savez("data.npz", **batch(70))
    return tmp_path


@pytest.fixture
def train(cli):
    def run(*flags, data=("data.npz",), status=0):
        outcome = cli("train", "step.onnx", "--device", "cpu", "--data", *data, *flags)
        assert outcome.status == status, outcome.stderr
        return outcome

    return run


@pytest.fixture
def fed(monkeypatch):
    """The ``x`` of each micro-batch of each step."""
    seen, step = [], Trainer.step

    def spy(self, feeds):
        feeds = feeds if isinstance(feeds, dict) else list(feeds)
        seen.append([part["x"] for part in ([feeds] if isinstance(feeds, dict) else feeds)])
        return step(self, feeds)

    monkeypatch.setattr(Trainer, "step", spy)
    return seen


def records():
    return [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]


def outputs(name):
    files = [f"--checkpoint={name}", f"--log={name}/log.jsonl", f"--export={name}/trained.onnx"]
    return [*files, "--eval-data=data.npz", "--batch-size=8", "--schedule=cosine"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_it_trains_evaluates_logs_and_exports(train, folder):
    np.savez("data.npz", **batch(500))
    np.savez("held.npz", **batch(100, seed=1))
    flags = ["--epochs=4", "--lr=0.03", "--eval-data=held.npz", "--log=log.jsonl"]
    result = train(*flags, "--export=out.onnx", "--export-dtype=bf16", "--json").json
    assert (result["status"], result["steps"], result["emulated"]) == ("finished", 64, True)
    assert result["evaluation"]["accuracy"] > 0.7
    steps = [record for record in records() if "loss" in record]
    assert [record["step"] for record in steps] == list(range(1, 65))
    assert (steps[0]["skipped"], steps[0]["loss_scale"], steps[1]["loss_scale"]) == (
        True,
        2**19,
        2**18,
    )
    assert sum(record["skipped"] for record in steps) == result["skipped"]
    assert [record["step"] for record in records() if "eval_loss" in record] == [16, 32, 48, 64]
    types = {tensor.data_type for tensor in onnx.load("out.onnx").graph.initializer}
    assert onnx.TensorProto.BFLOAT16 in types


def test_it_says_that_it_emulates_and_writes_a_report(train, folder):
    run = train("--report=run.html", "--eval-data=data.npz", "--epochs=3")
    assert "emulating float16" in run.stdout
    assert "ampc train step.onnx" in (folder / "run.html").read_text()


def test_a_terminal_gets_a_progress_bar(train, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    shown = train().stderr
    assert all(word in shown for word in ("3/3", "loss", "scale", "skipped", "rate"))


def test_each_epoch_takes_every_row_once_in_an_order_that_the_seed_fixes(train, fed):
    for flags in (["--epochs=2"], ["--seed=0"], ["--seed=1"], ["--no-shuffle"]):
        train(*flags)
    assert [len(parts[0]) for parts in fed[:6]] == [32, 32, 6] * 2
    first, second, again, reseeded, plain = np.concatenate([p[0] for p in fed])[:, 0].reshape(5, 70)
    np.testing.assert_array_equal(plain, batch(70)["x"][:, 0])
    np.testing.assert_array_equal(again, first)
    assert len({epoch.tobytes() for epoch in (first, second, reseeded, plain)}) == 4
    assert sorted(first) == sorted(second) == sorted(plain)


def test_every_form_of_data_gives_the_same_run(train, folder):
    data = batch(70)
    save_file(data, "data.safetensors")
    (folder / "arrays").mkdir()
    (folder / "shards").mkdir()
    np.save("arrays/x.npy", np.asfortranarray(data["x"], ">f8"))
    np.save("arrays/labels.npy", data["labels"].astype(np.uint8))
    np.savez_compressed("shards/2.npz", **rows_of(data, slice(25)))
    np.savez("shards/10.npz", **rows_of(data, slice(25, None)), extra=[1])
    forms = [["data.safetensors"], ["arrays"], ["arrays/x.npy", "arrays/labels.npy"], ["shards"]]
    expected = train("--epochs=2", "--json").json
    assert [train("--epochs=2", "--json", data=form).json for form in forms] == [expected] * 4


def test_a_fixed_batch_size_sets_the_default_and_says_what_is_left_out(train, fed):
    model = plain_mlp()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 8
    compiled(model).save("step.onnx")
    run = train("--json", "--eval-data=data.npz")
    assert (run.json["batch_size"], run.json["steps"], run.json["evaluation"]["rows"]) == (8, 8, 64)
    assert "leaves out 6 of its 70 rows" in run.stderr
    train("--batch-size=24")
    assert [[len(x) for x in parts] for parts in fed[8:]] == [[8, 8, 8], [8, 8, 8], [8, 8]]
    assert "fixed batch size of 8" in train("--batch-size=12", status=2).stderr


def test_an_array_that_fits_its_input_whole_goes_to_every_batch(train):
    model = parse("""g (float[batch, 16] x, float[16] mask, float gain) => (float[batch, 16] logits)
        <float[16] w = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}> {
        a = Mul(x, w)  b = Mul(a, mask)  logits = Mul(b, gain)
    }""")
    compiled(model).save("step.onnx")
    for rows, steps in ((70, 9), (16, 2), (9, 2)):
        np.savez("data.npz", **batch(rows), mask=np.ones(16), gain=2.0)
        assert train("--batch-size=8", "--json").json["steps"] == steps


def test_flags_win_over_the_config_and_the_schedule_waits_for_skipped_steps(train, folder):
    config = 'steps = 99\nlr = 0.8\nschedule = "step"\nstep-size = 1\ngamma = 0.5\n'
    (folder / "run.toml").write_text(config)
    train("--config=run.toml", "--steps=8", "--lr=0.004", "--log=log.jsonl")
    applied = np.cumsum([0] + [not record["skipped"] for record in records()])
    assert 0 < applied[-1] < 8
    assert [r["learning_rate"] for r in records()] == pytest.approx(0.004 * 0.5 ** applied[:-1])


def test_a_resumed_run_remembers_its_settings(train, folder):
    flags = ["--seed=3", "--batch-size=9", "--micro-batches=2", "--warmup-steps=20", "--lr=0.1"]
    train("--epochs=2", "--checkpoint=straight", *flags)
    train("--steps=5", "--checkpoint=run", *flags)
    assert train("--epochs=2", "--checkpoint=run", "--json").json["resumed_at"] == 5
    assert contents(folder / "run") == contents(folder / "straight")
    assert "raise --steps or --epochs" in train("--epochs=2", "--checkpoint=run").stdout
    np.savez("data.npz", **batch(20))
    assert "its epoch restarts" in train("--epochs=3", "--checkpoint=run").stderr


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_with_the_same_bytes(train, folder):
    flags = ["--steps=60", "--checkpoint-every=2"]
    train(*flags, *outputs("straight"))
    log, draws = folder / "run/log.jsonl", random.Random(0)
    size = (folder / "straight/log.jsonl").stat().st_size
    command = [sys.executable, "-m", "ampc", "train", "step.onnx", "--data=data.npz"]
    for share in sorted(draws.uniform(0.02, 0.5) for _ in range(3)):
        with subprocess.Popen([*command, "--device=cpu", *flags, *outputs("run")]) as process:
            while process.poll() is None and not (
                log.exists() and log.stat().st_size > share * size
            ):
                time.sleep(0.001)
            time.sleep(draws.uniform(0, 0.005))
            process.kill()
    with log.open("a") as stream:
        stream.write('{"format": 1, "st')
    assert train(*flags, *outputs("run"), "--json").json["resumed_at"] > 0
    assert contents(folder / "run") == contents(folder / "straight")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_saves_and_stops(train, folder, monkeypatch, stop):
    train("--steps=12", *outputs("straight"))
    step = Trainer.step

    def interrupted(self, feeds):
        if self.steps == 6:
            os.kill(os.getpid(), stop)
        return step(self, feeds)

    monkeypatch.setattr(Trainer, "step", interrupted)
    result = train("--steps=12", *outputs("run"), "--json", status=128 + stop).json
    assert (result["status"], result["steps"], result["export"]) == ("interrupted", 7, None)
    assert train("--steps=12", *outputs("run"), "--json").json["resumed_at"] == 7
    assert contents(folder / "run") == contents(folder / "straight")


def test_a_loss_that_is_not_finite_names_the_node_and_keeps_the_checkpoint(train, folder):
    compiled().save("step.onnx")
    train("--checkpoint=run")
    good = (folder / CHECKPOINT).read_bytes()
    np.savez("data.npz", **batch(70) | {"x": np.full((70, 16), 6e4)})
    flags = ["--epochs=2", "--checkpoint=run", "--checkpoint-every=1", "--export=out.onnx"]
    said = train(*flags, status=1).stderr
    assert "stopped at step 4: the loss is" in said
    assert "the first to overflow is the MatMul node 'fc1/matmul', in float16" in said
    assert (folder / CHECKPOINT).read_bytes() == good
    assert not (folder / "out.onnx").exists()
    np.savez("data.npz", **batch(70) | {"x": np.full((70, 16), np.nan)})
    assert "the input 'x' is not finite" in train("--json", status=1).json["reason"]


def test_weights_that_overflow_on_the_last_step_are_not_exported(train, folder):
    compiled(optimizer=ampc.optim.SGD(3e38), level="O0").save("step.onnx")
    np.savez("data.npz", **batch() | {"x": batch()["x"] * 1000})
    assert "'fc1.weight' is no longer finite" in train("--export=out.onnx", status=1).stderr
    assert not (folder / "out.onnx").exists()


@pytest.mark.parametrize(("dynamic", "last_step"), [(True, 12), (False, 10)])
def test_skips_at_the_lowest_scale_stop_the_run(train, dynamic, last_step):
    model = parse("""g (float[batch, 16] x) => (float loss) <float[1] w = {0}> {
        scaled = Mul(x, w)  [root] y = Sqrt(scaled)  loss = ReduceMean<keepdims = 0>(y)
    }""")
    optimizer = ampc.optim.SGD(0.1, parameters=[{"params": ["w"]}])
    settings = {"use_dynamic_loss_scaling": dynamic, "init_loss_scaling": 4}
    compiled(model, optimizer, "loss", **settings).save("step.onnx")
    result = train("--steps=50", "--json", status=1).json
    assert (result["status"], result["steps"], result["loss"]) == ("diverged", last_step, 0)
    assert "10 steps in a row overflowed" in result["reason"]
    assert "root" in result["reason"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--batch-size=0"], "batch-size must be a whole number of at least 1"),
        (["--lr=-1"], "learning_rate must be"),
        (["--schedule=cosin"], "did you mean 'cosine'"),
        (["--gamma=0.5"], "unknown key 'gamma'"),
        (["--eval-every=2"], "--eval-every needs --eval-data"),
        (["--export=out.onnx", "--export-dtype=int8"], "unknown dtype 'int8'"),
        (["--export=step.onnx"], "refusing to write over the input"),
        (["--export=data.npz/out.onnx"], "cannot write"),
        (["--log=data.npz"], "refusing to write over the input"),
        (["--log=notes.toml"], "is not a log"),
        (["--checkpoint=data.npz"], "takes a folder"),
        (["--config=notes.toml"], "did you mean 'epochs'"),
    ],
)
def test_bad_flags_are_refused_before_any_step(train, fed, folder, flags, words):
    (folder / "notes.toml").write_text("epoch = 3\n")
    before = contents(folder)
    assert words in train(*flags, status=2).stderr
    assert not fed
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": batch()["x"], "label": batch()["labels"]}, "misspelled as 'label'"),
        (batch() | {"labels": np.zeros(7, int)}, "'x' has 8, 'labels' has 7"),
        (batch() | {"x": np.zeros((8, 3))}, "axis 1 has size 3, not 16"),
        (batch(99) | {"labels": np.arange(99) // 98 * 10}, "has 10 classes"),
        (batch(0), "holds no rows"),
    ],
)
def test_bad_data_is_refused_before_any_step(train, fed, arrays, words):
    np.savez("data.npz", **arrays)
    assert words in train(status=2).stderr
    assert not fed
