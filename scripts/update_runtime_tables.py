"""Regenerate the tables that ampc ships about the installed ONNX Runtime.

    make tables

Writes the CUDA and WebGPU providers' kernel registries and the signatures of ONNX Runtime's own
ops. The CUDA provider must load, on a GPU or on the null device (which `make tables` sets up).
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxruntime_ep_webgpu as webgpu
from onnxruntime.capi import onnxruntime_pybind11_state as native

PACKAGE = Path(__file__).parent.parent / "ampc"
OPEN_END = 2**31 - 1
FLOATS = {"tensor(float)", "tensor(float16)", "tensor(bfloat16)", "tensor(double)"}
FLOATS |= {f"seq({name})" for name in FLOATS}


def qualified(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


def kernel_table(registered: Iterable[Any]) -> dict[str, Any]:
    """Per op: the versions of each kernel, and the float types of each of its type variables."""
    ops = defaultdict(list)
    for kernel in registered:
        if kernel.domain in ("", "com.microsoft"):
            since, until = kernel.version_range
            types = {v: sorted(FLOATS & set(t)) for v, t in sorted(kernel.type_constraints.items())}
            entry = [since, None if until == OPEN_END else until, types]
            if entry not in ops[qualified(kernel.domain, kernel.op_name)]:
                ops[qualified(kernel.domain, kernel.op_name)].append(entry)
    return {op: sorted(kernels, key=json.dumps) for op, kernels in ops.items()}


def runtime_ops() -> dict[str, Any]:
    """The ops that ONNX Runtime defines and ONNX, at that version, does not."""
    return {
        qualified(schema.domain, schema.name): {
            "since": schema.since_version,
            "inputs": [parameter.typeStr for parameter in schema.inputs],
            "outputs": [parameter.typeStr for parameter in schema.outputs],
            "types": {
                c.type_param_str: sorted(c.allowed_type_strs) for c in schema.type_constraints
            },
        }
        for schema in sorted(native.get_all_operator_schema(), key=lambda s: s.since_version)
        if schema.domain in ("", "com.microsoft")
        and not schema.deprecated
        and not onnx.defs.has(schema.name, schema.since_version, schema.domain)
    }


def render(ops: dict[str, Any]) -> str:
    """One op to a line, so that a new release gives a readable diff."""
    lines = (f"{json.dumps(op)}:{json.dumps(ops[op], separators=(',', ':'))}" for op in sorted(ops))
    return f'{{"onnxruntime":"{onnxruntime.__version__}","ops":{{\n' + ",\n".join(lines) + "\n}}\n"


def main() -> None:
    cuda = [k for k in native.get_all_opkernel_def() if k.provider == "CUDAExecutionProvider"]
    if not cuda:
        sys.exit("the CUDA provider did not load")
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else PACKAGE
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # listing kernels needs no adapter
    onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
    tables = {
        "targets/cuda/kernels.json": kernel_table(cuda),
        "targets/webgpu/kernels.json": kernel_table(
            native.get_registered_ep_kernel_defs(webgpu.get_ep_name())
        ),
        "graph/runtime_ops.json": runtime_ops(),
    }
    for name, ops in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(render(ops), encoding="utf-8")


if __name__ == "__main__":
    main()
