"""`ampc doctor --kernels`, which holds the emulator to real kernels."""

from dataclasses import replace

import pytest

from ampc.runtime.devices import emulating, resolve_device
from ampc.runtime.kernel_check import compare
from ampc.runtime.providers import webgpu_has_gpu
from ampc.targets import find_target
from tests.null_device import has_real_gpu

# Control flow, sizes, ops that the safety rules never lower, and ONNX Runtime's own fused ops.
NOT_PROBED = {"Cast", "If", "Shape", "DFT", "DequantizeLinear", "TopK"}


def only(monkeypatch, *ops):
    monkeypatch.setattr(compare, "PROBES", [p for p in compare.PROBES if p.op in ops])


@pytest.mark.webgpu
def test_the_emulator_agrees_with_webgpu_on_every_op(cli):
    outcome = cli("doctor", "--kernels", "--device", "webgpu", "--json")
    assert outcome.json["disagreements"] == []
    assert outcome.status == 0
    assert {op for op in outcome.json["not_probed"] if "." not in op} == NOT_PROBED
    trials = outcome.json["trials"]
    assert {"overflow", "underflow", "long sum"} <= {trial["stimulus"] for trial in trials}
    assert sum(trial["device"]["error"] > 0.1 for trial in trials) > 10  # the inputs do strain


@pytest.mark.webgpu
def test_an_emulator_with_wrong_beliefs_is_found_out(cli, monkeypatch):
    only(monkeypatch, "MatMul", "Tanh", "Add")
    device = resolve_device("webgpu", "webgpu")
    believing = replace(device.target, arithmetic=find_target("cuda").arithmetic)
    monkeypatch.setattr(compare, "real_device", lambda _: replace(device, target=believing))
    outcome = cli("doctor", "--kernels")
    rows = [line.split() for line in outcome.stdout.splitlines()]
    assert outcome.status == 1
    assert ["MatMul", "float16", "long", "sum"] in [row[:4] for row in rows]
    assert ["Tanh", "float16", "underflow"] in [row[:3] for row in rows]
    assert "Add" not in [row[0] for row in rows]
    assert ("a software adapter" in outcome.stdout) == device.is_software


@pytest.mark.gpu
def test_the_emulator_agrees_with_cuda_on_every_op(cli):
    assert cli("doctor", "--kernels", "--device", "cuda", "--json").json["disagreements"] == []


def failures_on_cuda():
    trials = compare.check_kernels(resolve_device("cuda", "cuda")).trials
    failed = {(t.op, t.dtype, t.device.failure or t.emulator.failure) for t in trials}
    return {found for found in failed if found[2]}, {trial.dtype for trial in trials}


def test_every_probe_runs_on_cuda_and_in_its_emulator(null_device):
    failed, dtypes = null_device.call(failures_on_cuda)
    assert dtypes == {"float16", "bfloat16"}
    # cuDNN's stand-in cannot pack recurrent weights.
    assert {found for found in failed if found[0] not in ("RNN", "GRU", "LSTM")} == set()


@pytest.mark.parametrize("flags", [["--device", "cpu"], []])
def test_there_is_nothing_to_check_without_a_device(cli, monkeypatch, flags):
    if not flags and (has_real_gpu() or webgpu_has_gpu()):
        monkeypatch.setattr(compare, "resolve_device", lambda *_: emulating())
    outcome = cli("doctor", "--kernels", *flags)
    assert outcome.status == 2
    assert "needs a GPU, or --device webgpu" in outcome.stderr
