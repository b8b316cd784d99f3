"""``ampc bench``. Without a GPU, only the CPU's times of fp32 models mean anything."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ampc.runtime import timing
from tests.conversion.judging import convert, normal, with_weights
from tests.helpers import parse
from tests.training.compiling import compile_step

NETWORK = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) r = Relu(h) y = Mul(r, gain) }"


@pytest.fixture
def files(tmp_path):
    models = {
        name: with_weights(parse(NETWORK, 21), w=(16, 16), gain=np.array(gain))
        for name, gain in (("plain", 1.0), ("louder", 1.25))
    }
    models["low"] = convert(models["plain"], low_io=["*"]).model
    models["bf16"] = convert(models["plain"], "bfloat16", low_io=["*"]).model
    paths = {name: tmp_path / f"{name}.onnx" for name in (*models, "O0", "O2", "other")}
    for name, model in models.items():
        onnx.save(model, paths[name])
    for name, source, level in (
        ("O0", "plain", "O0"),
        ("O2", "plain", "O2"),
        ("other", "louder", "O0"),
    ):
        compile_step(models[source], loss="mse:y", level=level, train=["w"]).save(paths[name])
    np.savez(tmp_path / "feeds.npz", x=normal(3, 16), labels=np.zeros((3, 16), np.float32))
    return paths | {"data": tmp_path / "feeds.npz"}


def test_turns_alternate_and_the_warm_up_does_not_count(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(name, milliseconds):
        def run():
            order.append(name)
            clock[0] += milliseconds.pop(0) / 1e3

        return run

    runs = [taking("a", [900, 1, 2, 3, 4, 500]), taking("b", [900, 7, 7, 7, 7, 7])]
    first, second = timing.time_in_turns(runs, 5, warm_up=1)
    assert "".join(order) == "abba" * 3
    assert (first.low, first.median, first.high, second.median) == pytest.approx((2, 3, 4, 7))


def test_models_are_timed_and_held_to_the_first(cli, files):
    command = ["bench", files["plain"], files["louder"], "--device", "cpu", "--runs", 3]
    found = cli(*command, "--data", files["data"], "--json").json
    assert (found["device"], found["shapes"]) == ("cpu", {"x": [3, 16]})
    assert [result["error"] for result in found["results"]] == pytest.approx([0, 0.25])
    assert all(0 < r["times"]["low"] <= r["times"]["median"] for r in found["results"])
    text = cli(*command).stdout
    assert f"the CPU: {found['hardware']}" in text and "2.5e-01" in text and "synthetic" in text


def test_steps_are_held_to_the_first_ones_gradient(cli, files):
    command = ["bench", files["O0"], files["other"], "--device", "cpu", "--runs", 3, "--json"]
    found = cli(*command, "--data", files["data"]).json
    assert [result["error"] for result in found["results"]] == pytest.approx([0, 1.25**2 - 1])
    assert "give one with --data" in cli(*command).stderr


def test_what_would_mislead_is_refused(cli, files):
    for names, flags, words in (
        (("plain", "low"), [], "only emulates the 16 bits of"),
        (("O2",), ["--data", files["data"]], "only emulates the 16 bits of"),
        (("plain", "O0"), [], "cannot be timed against each other"),
        (("plain",), ["--runs", 1], "runs must be"),
    ):
        outcome = cli("bench", *(files[name] for name in names), "--device", "cpu", *flags)
        assert (outcome.status, outcome.stdout) == (2, "") and words in outcome.stderr


@pytest.mark.webgpu
def test_a_software_adapter_is_refused_and_a_gpu_is_timed(cli, files, monkeypatch):
    command = ["bench", files["plain"], files["low"], "--device", "webgpu", "--runs", 2]
    monkeypatch.setattr("ampc.runtime.providers.webgpu_has_gpu", lambda: False)
    assert "is software, not a GPU" in cli(*command).stderr
    monkeypatch.setattr("ampc.runtime.providers.webgpu_has_gpu", lambda: True)
    assert 0 < cli(*command, "--json").json["results"][1]["error"] < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("names", [("plain", "low", "bf16"), ("O0", "O2")])
def test_it_runs_on_the_cuda_provider(names, files, null_device):
    command = [sys.executable, "-m", "ampc", "bench", *(files[name] for name in names)]
    command += ["--data", files["data"], "--runs", "2", "--json"]
    done = subprocess.run(command, env=null_device.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["device"] == "cuda" and len(found["results"]) == len(names)
