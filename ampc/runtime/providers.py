"""Starting ONNX Runtime's GPU providers, or finding what stands in their way."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from ampc.support.errors import one_line

NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
FATAL_ONLY = 4
_NOT_FAITHFUL = ["EliminateDropout"]  # it drops one in training mode too
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_BUILDS = ("onnxruntime", "onnxruntime-gpu")


def installed_builds() -> dict[str, str]:
    """The distributions of ONNX Runtime that are installed, with their versions."""
    found = {}
    for name in _BUILDS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def available() -> list[str]:
    return list(ort.get_available_providers())


def start(model: bytes | str, device: str, options: Any, settings: Mapping[str, str]) -> Any:
    """A session that runs on ``device``'s provider, with these of its settings, or fails."""
    wanted = None
    if device == "webgpu":
        options.add_provider_for_devices([_webgpu_device()], dict(settings))
    else:
        wanted = [(NAMES[device], dict(settings))]
    session = ort.InferenceSession(
        model, options, wanted, enable_fallback=0, disabled_optimizers=_NOT_FAITHFUL
    )
    if NAMES[device] not in session.get_providers():
        raise RuntimeError(f"{NAMES[device]} did not start; 'ampc doctor' says why")
    session.disable_fallback()
    return session


def trivial_session(
    device: str, settings: Mapping[str, str], dtype: int = TensorProto.FLOAT, options: Any = None
) -> Any:
    x, y = (helper.make_tensor_value_info(name, dtype, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    ort.set_default_logger_severity(FATAL_ONLY)
    options = options or ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    return start(model.SerializeToString(), device, options, settings)


def cuda_gpu_count() -> int:
    """Asks the driver, which needs no context on any GPU for it."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError, AttributeError):  # a stand-in may lack the call
        driver = ctypes.CDLL(_DRIVER)
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return max(count.value, 1)


def hardware_name(device: str, index: int = 0) -> str:
    """What the maker calls the GPU or the processor."""
    if device == "webgpu":
        gpu = _webgpu_device().device
        return str(gpu.metadata.get("Description") or f"{gpu.vendor} GPU {gpu.device_id:#06x}")
    if device == "cuda":
        name, handle = ctypes.create_string_buffer(256), ctypes.c_int(0)
        with contextlib.suppress(OSError, AttributeError):
            driver = ctypes.CDLL(_DRIVER)
            driver.cuDeviceGet(ctypes.byref(handle), index)
            driver.cuDeviceGetName(name, len(name), handle)
        return name.value.decode(errors="replace") or "a GPU that its driver does not name"
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


@functools.cache
def cuda_obstacle(index: int = 0) -> str | None:
    """The first thing that stands between this machine and CUDA, on GPU ``index`` alone."""
    if NAMES["cuda"] not in available():
        if len(installed_builds()) > 1:
            return (
                "onnxruntime has overwritten onnxruntime-gpu; uninstall both, then reinstall ampc"
            )
        return "this build of ONNX Runtime has no CUDA provider; it needs onnxruntime-gpu"
    try:
        status = ctypes.CDLL(_DRIVER).cuInit(0)
    except OSError:
        return f"no NVIDIA driver was found ({_DRIVER} does not load), so there is no usable GPU"
    if status:
        return f"the NVIDIA driver finds no usable GPU (cuInit returns {status})"
    if _starts_on_cuda(index):
        return None
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        ort.preload_dlls()  # finds the libraries of the `cuda` extra
    if _starts_on_cuda(index):
        return None
    return "the CUDA 13 or cuDNN 9 libraries do not load; install ampc with its `cuda` extra"


def _starts_on_cuda(index: int) -> bool:
    try:
        trivial_session("cuda", {"device_id": str(index)})
    except Exception:
        return False
    return True


@functools.cache
def _webgpu_device() -> Any:
    """The plugin's device: a GPU if there is one, else the CPU, for a software adapter."""
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        return None

    def offered() -> Any:
        return next((d for d in ort.get_ep_devices() if d.ep_name == NAMES["webgpu"]), None)

    if offered() is None:
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        ort.set_default_logger_severity(FATAL_ONLY)
        ort.register_execution_provider_library("ampc.webgpu", plugin.get_library_path())
    return offered()


def webgpu_has_gpu() -> bool:
    device = _webgpu_device()
    return device is not None and device.device.type == ort.OrtHardwareDeviceType.GPU


@functools.cache
def webgpu_anchor() -> Any:
    """A session that lives as long as the process: tensors on WebGPU need one to belong to."""
    with _stderr_dropped():  # Dawn writes notes on the adapter's limits there
        return trivial_session("webgpu", {}, TensorProto.FLOAT16)


@functools.cache
def webgpu_obstacle() -> str | None:
    """The first thing that stands between this machine and fp16 on WebGPU."""
    if _webgpu_device() is None:
        return "its provider is not installed; install ampc with its `webgpu` extra"
    try:
        session = webgpu_anchor()
    except Exception:
        return (
            "no adapter was found; it needs a GPU and its driver (on Linux, with libvulkan1), "
            "or a software Vulkan driver such as Mesa's lavapipe, named in VK_ICD_FILENAMES"
        )
    try:
        session.run(None, {"x": np.ones(1, np.float16)})
    except Exception as error:
        return f"its adapter does not compute in fp16 ({one_line(error)})"
    return None


@contextlib.contextmanager
def _stderr_dropped() -> Iterator[None]:
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)
