"""The rig that other tests rest on."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.helpers import ROOT, parse, relative_error
from tests.null_device import WorkerCrash, gpus_touched, has_real_gpu, libraries


def saved(tmp_path, text, opset=21):
    onnx.save(parse(text, opset), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_plan_counts_what_the_provider_runs(null_device, tmp_path):
    text = """g (float[8, 8] x) => (float16[8, 8] y) {
        low = Cast<to = 10>(x)
        y = MatMul(low, low)
    }"""
    plan = null_device.plan(saved(tmp_path, text), {"x": np.ones((8, 8), np.float32)})
    assert plan["ops"] == {"Cast": 1, "MatMul": 1}
    assert (plan["launches"], plan["casts"], plan["low_heavy"]) == (2, 1, 1.0)
    assert plan["traffic_bytes"] == 64 * (4 + 2) + 64 * 3 * 2
    assert plan["cpu_float_ops"] == {}
    cast, product = plan["kernels"]
    assert "OP_Cast<float, __half>" in cast and product == "cublasGemmEx"
    assert sum(plan["kernels"].values()) == plan["launches"]
    assert (plan["upload_mb"], plan["bytes_to_host"], plan["waits"]) == (0, 0, 2)


def test_plan_sees_float_work_that_falls_to_the_cpu(null_device, tmp_path):
    model = saved(tmp_path, "g (float[8, 8] x) => (float y) { r = Relu(x) y = Det(r) }")
    plan = null_device.plan(model, {"x": np.ones((8, 8), np.float32)})
    assert plan["cpu_float_ops"] == {"Det": 1}
    assert (plan["copies_to_host"], plan["bytes_to_host"], plan["bytes_to_device"]) == (1, 256, 4)
    assert plan["waits"] > 2


def test_peak_memory_counts_inputs_intermediates_and_outputs(null_device, tmp_path):
    text = """g (float[1000, 250] x) => (float[1, 1] y) {
        across = Transpose(x)
        square = MatMul(x, across)
        y = ReduceMax(square)
    }"""
    plan = null_device.plan(saved(tmp_path, text), {"x": np.ones((1000, 250), np.float32)})
    assert 1 + 4 <= plan["peak_mb"] <= 1 + 1 + 4.3


def touched_by_a_session_on(gpu, model):
    import onnxruntime as ort

    before = gpus_touched()
    provider = ("CUDAExecutionProvider", {"device_id": gpu})
    ort.InferenceSession(model, providers=[provider]).run(None, {"x": np.ones(8, np.float32)})
    return before, gpus_touched()


def test_it_sees_which_gpus_a_process_touches(null_devices, tmp_path):
    model = saved(tmp_path, "g (float[8] x) => (float[8] y) { y = Relu(x) }")
    device = null_devices(gpus=3)
    assert device.call(touched_by_a_session_on, 2, model) == ([], [2])
    assert device.call(touched_by_a_session_on, 0, model) == ([2], [0, 2])


def test_the_architecture_decides_the_kernel(null_device, null_devices, tmp_path):
    text = """g (float16[2, 64, 128] x) => (float16[2, 64, 128] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)
    }"""
    model, feeds = saved(tmp_path, text), {"x": np.ones((2, 64, 128), np.float16)}
    assert null_device.plan(model, feeds)["kernels"] == {"cudnnBackendExecute": 1}
    (kernel,) = null_devices(sm=80).plan(model, feeds)["kernels"]
    assert kernel.startswith("flash::flash_fwd_kernel")


def test_a_missing_kernel_does_not_load(null_device, tmp_path):
    model = saved(tmp_path, "g (bfloat16[8] x) => (bfloat16[8] y) { y = Log(x) }")
    with pytest.raises(AssertionError, match="Log"):
        null_device.loads(model)


def test_exceptions_come_back_and_a_crash_is_survived(null_device):
    worker = null_device.call(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        null_device.call(int, "x")
    assert null_device.call(os.getpid) == worker != os.getpid()
    with pytest.raises(WorkerCrash, match="status 7"):
        null_device.call(os._exit, 7)
    assert null_device.call(os.getpid) != worker


def test_the_null_device_is_no_gpu(null_device):
    assert null_device.call(has_real_gpu) is False


def test_a_command_runs_on_it(null_device):
    program = "import ctypes; print(ctypes.CDLL('libcudnn.so.9').cudnnGetVersion())"
    command = [sys.executable, "-m", "tests.null_device", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "91400\n"


def test_missing_headers_are_named(null_device, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_INCLUDE", str(tmp_path))
    with pytest.raises(libraries.Unavailable, match="headers of CUDA 13"):
        libraries.build(tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_ci_turns_every_skip_but_the_gpus_into_a_failure(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such')\n")
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_skips(): pytest.skip('no compiler')\n"
        "@pytest.mark.gpu\n"
        "def test_on_gpu(): pass\n"
    )
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", tmp_path]
    command += ["-p", "tests.conftest", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    environment = os.environ | {"AMPC_REQUIRE_ALL": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert f"1 failed, 1 {'passed' if has_real_gpu() else 'skipped'}, 1 error" in done.stdout


def test_relative_error_spans_all_arrays_and_never_hides_nan():
    assert relative_error({"a": [3.0], "b": [5.0]}, {"a": [3.0], "b": [4.0]}) == pytest.approx(0.2)
    assert relative_error([np.nan], [1.0]) == np.inf
