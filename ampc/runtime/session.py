"""ONNX Runtime sessions that run where they are asked to, or say why they cannot."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
from onnx import TensorProto, helper

from ampc.graph.save import stored_bytes, to_proto, write_model
from ampc.runtime.cpu_kernels import with_cpu_kernels
from ampc.support.errors import AmpcError, one_line
from ampc.support.settings import DEVICES, choose

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_CUDA = "CUDAExecutionProvider"
_IN_MEMORY_LIMIT = 64 * 2**20
_FATAL_ONLY = 4
_BUILDS = ("onnxruntime", "onnxruntime-gpu")


class RunError(AmpcError):
    """ONNX Runtime refused a model or its inputs."""


@contextlib.contextmanager
def runtime_errors(what: str) -> Iterator[None]:
    """ONNX Runtime's exceptions have no common base but Exception."""
    try:
        yield
    except (AmpcError, MemoryError):
        raise
    except Exception as error:
        raise RunError(f"{what}: {one_line(error)}") from error


def run_within(seconds: float, session: Any, outputs: list[str], feeds: dict[str, Any]) -> Any:
    """``session.run``, which fails rather than go on for longer."""
    options = ort.RunOptions()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(outputs, feeds, options)
    finally:
        timer.cancel()


def resolve_device(device: str) -> str:
    """``cuda`` or ``cpu``. Asking for ``cuda`` never falls back."""
    chosen = choose("device", device, DEVICES, {"gpu": "cuda"})
    if chosen == "cpu":
        return chosen
    obstacle = cuda_obstacle()
    if obstacle and chosen == "cuda":
        raise AmpcError(f"CUDA is not available: {obstacle}")
    return "cpu" if obstacle else "cuda"


def installed_builds() -> dict[str, str]:
    """The distributions of ONNX Runtime that are installed, with their versions."""
    found = {}
    for name in _BUILDS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def providers() -> list[str]:
    return list(ort.get_available_providers())


@functools.cache
def cuda_obstacle() -> str | None:
    """The first thing that stands between this machine and the CUDA provider."""
    if _CUDA not in providers():
        if len(installed_builds()) > 1:
            return (
                "onnxruntime has overwritten onnxruntime-gpu; uninstall both, then reinstall ampc"
            )
        return "this build of ONNX Runtime has no CUDA provider; it needs onnxruntime-gpu"
    try:
        status = ctypes.CDLL(DRIVER).cuInit(0)
    except OSError:
        return f"no NVIDIA driver was found ({DRIVER} does not load), so there is no usable GPU"
    if status:
        return f"the NVIDIA driver finds no usable GPU (cuInit returns {status})"
    if _starts_on_cuda():
        return None
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        ort.preload_dlls()  # finds the libraries of the `cuda` extra
    if _starts_on_cuda():
        return None
    return "the CUDA 13 or cuDNN 9 libraries do not load; install ampc with its `cuda` extra"


def _starts_on_cuda() -> bool:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    ort.set_default_logger_severity(_FATAL_ONLY)
    try:
        _start(model.SerializeToString(), "cuda", _options(optimize=False), {})
    except Exception:
        return False
    return True


def open_session(
    model: ir.Model,
    device: str,
    *,
    optimize: bool = True,
    tf32: bool = True,
    configure: Callable[[Any, dict[str, str]], None] | None = None,
) -> Any:
    """An ``InferenceSession`` on a resolved device. Unoptimized, nodes run as they are written.

    ``configure`` may change the session's options and the CUDA provider's.
    """
    options, cuda_options = _options(optimize), {"use_tf32": str(int(tf32))}
    if configure is not None:
        configure(options, cuda_options)
    if device == "cpu":  # the pattern is one more block, on top of what the first run took
        options.enable_mem_pattern = False
    model = with_cpu_kernels(model) if device == "cpu" else model
    with runtime_errors("ONNX Runtime cannot load the model"):
        if stored_bytes(model) <= _IN_MEMORY_LIMIT:
            return _start(to_proto(model).SerializeToString(), device, options, cuda_options)
        with tempfile.TemporaryDirectory(prefix="ampc-", ignore_cleanup_errors=True) as folder:
            files = [Path(folder, "weights"), Path(folder, "model.onnx")]
            with files[0].open("wb") as weights, files[1].open("wb") as graph:
                write_model(model, files, [weights, graph])
            return _start(str(files[1]), device, options, cuda_options)


def _options(optimize: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The default order puts off a tensor's last reader, and so keeps every tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _start(model: bytes | str, device: str, options: Any, cuda_options: dict[str, str]) -> Any:
    wanted = [(_CUDA, cuda_options)] if device == "cuda" else ["CPUExecutionProvider"]
    session = ort.InferenceSession(model, options, wanted, enable_fallback=0)
    if device == "cuda" and _CUDA not in session.get_providers():
        raise RunError("the CUDA provider did not start; 'ampc doctor' says why")
    session.disable_fallback()
    return session
