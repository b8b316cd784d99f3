"""Casts of large host arrays by ONNX Runtime, which is twenty times as fast as numpy at fp16."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.tensors import Array
from ampc.runtime.buffers import wrapped
from ampc.runtime.devices import emulating
from ampc.runtime.session import open_session, runtime_errors


def cast_into(destination: Array, source: Array) -> None:
    """Both are contiguous, and of one size. Rounds as ``convert_array`` does."""
    session = _session(*(ir.DataType.from_numpy(array.dtype) for array in (source, destination)))
    with runtime_errors("casting"):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", wrapped(source.reshape(-1)))
        binding.bind_ortvalue_output("y", wrapped(destination.reshape(-1)))
        session.run_with_iobinding(binding)


@functools.cache
def _session(source: ir.DataType, destination: ir.DataType) -> Any:
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="cast"), ir_version=10)
    b = Builder(model)
    b.output(b.input("x", source, ["n"]).cast(destination), "y")
    return open_session(model, dataclasses.replace(emulating(), threads=1), as_written=True)
