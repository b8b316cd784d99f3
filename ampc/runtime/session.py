"""ONNX Runtime sessions that run where they are asked to, or say why they cannot."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ampc.graph.io.save import stored_bytes, to_proto, write_model
from ampc.runtime import providers
from ampc.runtime.cpu_kernels import with_cpu_kernels
from ampc.runtime.devices import Device
from ampc.runtime.pool import join_pool
from ampc.support.errors import AmpcError, one_line

_IN_MEMORY_LIMIT = 64 * 2**20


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


def open_session(model: ir.Model, device: Device, *, as_written: bool = False) -> Any:
    """An ``InferenceSession`` with the kernels that a user's own would have.

    ``as_written`` runs each node as it is, in order, and fp32 products in full fp32.
    """
    options, settings = ort.SessionOptions(), {}
    options.log_severity_level = providers.FATAL_ONLY
    options.intra_op_num_threads = device.threads
    # A pattern is one more block as large as all of a run's temporaries, for each input shape.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = device.reuses_memory
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    is_frugal = device.is_pooled or device.captures
    if as_written or is_frugal:
        # The default order puts off a tensor's last reader, and so keeps every tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if is_frugal:
        # Planned reuse holds a buffer until the next tensor of its shape, however far off that is.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if device.name == "cuda":
        # Turning TF32 off also takes the tensor cores from 16-bit convolutions.
        settings = {"device_id": str(device.index), "use_tf32": str(int(not as_written))}
        settings["enable_cuda_graph"] = str(int(device.captures))
    model = with_cpu_kernels(model) if device.name == "cpu" else model
    with runtime_errors("ONNX Runtime cannot load the model"):
        if device.is_pooled:
            join_pool(options, device.name, device.index)
        if stored_bytes(model) <= _IN_MEMORY_LIMIT:
            serialized = to_proto(model).SerializeToString()
            return providers.start(serialized, device.name, options, settings)
        with tempfile.TemporaryDirectory(prefix="ampc-", ignore_cleanup_errors=True) as folder:
            files = [Path(folder, "weights"), Path(folder, "model.onnx")]
            with files[0].open("wb") as weights, files[1].open("wb") as graph:
                write_model(model, files, [weights, graph])
            return providers.start(str(files[1]), device.name, options, settings)
