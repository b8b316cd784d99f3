"""What the CUDA provider makes of a model. These functions run on the null device."""

from __future__ import annotations

import json
import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ampc.data.arrays import read_arrays
from tests.null_device.counts import counting

CUDA = "CUDAExecutionProvider"
FLOATS = {"float": 4, "double": 8, "float16": 2, "bfloat16": 2}
SIZES = FLOATS | {"int64": 8, "int32": 4}
FREE = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape", "Size"}
PICKING = {"Gather", "GatherND", "GatherElements", "Slice"}  # read only what they write
HEAVY = {"MatMul", "FusedMatMul", "Gemm", "Conv", "FusedConv", "ConvTranspose"}


def cuda_session(model: Path, profile: str | None = None) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    session = ort.InferenceSession(model, options, [CUDA], enable_fallback=0)
    if session.get_providers()[0] != CUDA:
        raise RuntimeError("the CUDA provider did not start")
    session.disable_fallback()
    return session


def on_device(array: np.ndarray) -> Any:
    import onnxruntime as ort

    array = np.require(array, requirements=["C", "A"])
    if array.dtype.name != "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
    return ort.OrtValue.ortvalue_from_shape_and_type(array.shape, 16, "cuda", 0)


def load_error(model: Path) -> str | None:
    try:
        cuda_session(model)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return str(error)
    return None


def plan(model: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        session = cuda_session(model, f"{scratch}/profile")
        if "ampc.step" in session.get_modelmeta().custom_metadata_map:
            feeds = {**read_arrays(model.with_suffix(".safetensors"), "state"), **feeds}
        binding = session.io_binding()
        values = {name: on_device(array) for name, array in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for _ in range(2):
            for output in session.get_outputs():
                binding.bind_output(output.name, "cuda")
            with counting() as counts:
                session.run_with_iobinding(binding)
        events = json.loads(Path(session.end_profiling()).read_text())
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    nodes = [e["args"] for e in events if e["ts"] >= start and "provider" in e.get("args", {})]
    in_use = [int(node.get("mem_bytes_in_use", 0)) for node in nodes if node["provider"] == CUDA]
    peak = max(in_use, default=0) + sum(array.nbytes for array in feeds.values())
    del counts["peak_reserved_bytes"]  # the warm-up has reserved all that the run needs
    sizes = {"upload_mb": counts["bytes_to_device"] / 1e6, "peak_mb": peak / 1e6}
    return counts | sizes | _summarize(nodes)


def _tensors(node: dict[str, Any], *sides: str) -> list[tuple[str, int]]:
    shapes = [item for side in sides for item in node.get(f"{side}_type_shape", [])]
    return [(dtype, math.prod(shape)) for item in shapes for dtype, shape in item.items()]


def _traffic(node: dict[str, Any]) -> int:
    if node["op_name"] in FREE:
        return 0
    read = "output" if node["op_name"] in PICKING else "input"
    touched = _tensors(node, read, "output")
    if node["op_name"] == "Attention" and len(*node["input_type_shape"][1].values()) == 2:
        touched += _tensors(node, "output")[:1] * 6  # it writes Q, K and V, and reads them back
    return sum(SIZES.get(dtype, 1) * size for dtype, size in touched)


def _summarize(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    on_cpu = Counter(
        node["op_name"]
        for node in nodes
        if node["provider"] != CUDA
        and any(dtype in FLOATS and size > 16 for dtype, size in _tensors(node, "input", "output"))
    )
    casts = [_tensors(node, "input", "output") for node in nodes if node["op_name"] == "Cast"]
    heavy = [_tensors(node, "output")[0] for node in nodes if node["op_name"] in HEAVY]
    low = sum(size for dtype, size in heavy if FLOATS.get(dtype) == 2)
    traffic = sum(map(_traffic, nodes))
    return {
        "nodes": len(nodes),
        "traffic_bytes": traffic,
        "traffic_mb": traffic / 1e6,
        "casts": sum(all(dtype in FLOATS for dtype, _ in ends) for ends in casts),
        "cpu_float_ops": dict(on_cpu),
        "low_heavy": round(low / max(1, sum(size for _, size in heavy)), 3),
        "ops": dict(Counter(node["op_name"] for node in nodes if node["provider"] == CUDA)),
    }
