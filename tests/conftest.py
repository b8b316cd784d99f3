"""Fixtures and rules for all tests.

cli("convert", model, "-o", out)    runs ampc in this process: .status, .stdout, .stderr, .json
null_device                         the real CUDA provider without a GPU (null_device/worker.py):
    .plan(path, feeds)              launches, traffic_mb, upload_mb, peak_mb, waits, kernels, ops...
    .loads(path)                    True, or raises with the provider's words; .load_error(path)
    .call(function, *args)          runs a module-level function there, and returns its result
    .environment                    for a subprocess of one's own
@pytest.mark.gpu                    runs only where a real CUDA device exists
@pytest.mark.webgpu                 runs only where WebGPU has an adapter, real or software
@pytest.mark.tensorrt               runs only where TensorRT for RTX is installed (tests/engines.py)
@pytest.mark.slow                   runs in `make test-slow`, not in `make test`
from tests.helpers import ...       parse, relative_error, case_names, and the data folders CASES,
                                    GOLDEN and TRAINING_GRAPHS
null_devices(gpus=2, sm=80)         a new process on a null device of another kind
from tests.null_device import ...   counting and gpus_touched, for use inside .call

With AMPC_REQUIRE_ALL=1, as in CI, a test that skips for any reason but a missing GPU fails.
"""

import contextlib
import json
import os
import signal
from typing import NamedTuple

import pytest

from ampc.runtime.providers import webgpu_obstacle
from tests import engines
from tests.null_device import NullDevice, Unavailable, has_real_gpu

NO_GPU = "needs a real CUDA device"


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored, and Python leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def cli(capfd, monkeypatch):
    from ampc.cli import main

    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def null_device():
    try:
        device = NullDevice()
    except Unavailable as error:
        pytest.skip(f"cannot build the null device: {error}")
    with device:
        yield device


@pytest.fixture
def null_devices(null_device):
    with contextlib.ExitStack() as stack:
        yield lambda **kind: stack.enter_context(NullDevice(**kind))


def pytest_runtest_setup(item):
    if item.get_closest_marker("webgpu") and (obstacle := webgpu_obstacle()):
        pytest.skip(f"WebGPU is not available: {obstacle}")
    if item.get_closest_marker("tensorrt") and not engines.is_installed():
        pytest.skip("TensorRT for RTX is not installed; its wheels are for Linux on x86-64")
    if item.get_closest_marker("gpu") and not has_real_gpu():
        pytest.skip(NO_GPU)


def forbid_skip(report):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("AMPC_REQUIRE_ALL") == "1":
        reason = report.longrepr[2]
        if not reason.endswith(NO_GPU):
            report.outcome, report.longrepr = "failed", f"AMPC_REQUIRE_ALL=1 forbids: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))
