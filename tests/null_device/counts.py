"""Reads what the stand-ins have counted. These functions run on the null device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

COUNTERS = (
    "launches", "graph_launches", "waits", "threads", "cudnn_plans",
    "copies_to_host", "bytes_to_host", "copies_to_device", "bytes_to_device",
)  # fmt: skip
RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
COUNTING = (RUNTIME, "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9")

_library = functools.cache(ctypes.CDLL)


def _variable(library: str, name: str) -> ctypes.c_long:
    return ctypes.c_long.in_dll(_library(library), f"null_{name}")


def counters() -> dict[str, int]:
    """Totals so far in this process."""
    return {name: sum(_variable(lib, name).value for lib in COUNTING) for name in COUNTERS}


@contextlib.contextmanager
def counting() -> Iterator[dict[str, Any]]:
    """Gives a dict that, once the block has ended, holds what the block asked of the device.

    launches, graph_launches
    kernels               launches by name: a C++ name with its template arguments, or the name of
                          a call to cuBLAS, cuDNN, cudaMemsetAsync or (within the device) cudaMemcpy
    waits                 times that the host stopped until the device had caught up;
                          a run with bound outputs has two of its own
    threads               in the grids of the provider's own kernels
    cudnn_plans           execution plans built, as for a convolution of a new shape
    copies_to_host, bytes_to_host, copies_to_device, bytes_to_device
    peak_reserved_bytes   the most that cudaMalloc had given out, beyond what it had at the start
    """
    counts: dict[str, Any] = {}
    before, launched = counters(), _kernels()
    peak = _variable(RUNTIME, "peak_reserved_bytes")
    peak.value = reserved = _variable(RUNTIME, "reserved_bytes").value
    yield counts
    counts |= {name: total - before[name] for name, total in counters().items()}
    counts |= {"kernels": dict(_kernels() - launched), "peak_reserved_bytes": peak.value - reserved}


def gpus_touched() -> list[int]:
    """The GPUs on which this process has had a context."""
    bits = _variable(RUNTIME, "gpus").value | _variable(DRIVER, "gpus").value
    return [gpu for gpu in range(bits.bit_length()) if bits >> gpu & 1]


def _kernels() -> Counter[str]:
    found: Counter[str] = Counter()
    for library in COUNTING:
        read, launches, index = _library(library).null_kernel, ctypes.c_long(), 0
        read.restype = ctypes.c_char_p
        while name := read(ctypes.c_long(index), ctypes.byref(launches)):
            found[_demangled(name)] += launches.value
            index += 1
    return found


@functools.cache
def _demangled(symbol: bytes) -> str:
    """Without the result, the parameters and ONNX Runtime's namespaces."""
    demangle = _library("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    name = (demangle(symbol, None, None, None) or symbol).decode()
    for noise in ("(anonymous namespace)::", "onnxruntime::", "contrib::", "cuda::"):
        name = name.replace(noise, "")
    depth = 0
    for position, letter in enumerate(name):
        depth += (letter == "<") - (letter == ">")
        if letter == "(" and not depth:
            return name[:position].removeprefix("void ")
    return name
