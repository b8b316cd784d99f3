"""Building TensorRT engines without a GPU.

    python -m tests.engines [--data FEEDS.npz] MODEL...

TensorRT for RTX is strongly typed like TensorRT 11, and builds ahead of time on the CPU. It leaves
the choice of kernels to the GPU that loads the engine, so nothing here runs one.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

_OPEN_SIZE = 8
_NO_DRIVER = "cudaError 35"  # logged on the way, even by builds that succeed
_errors: list[str] = []


def is_installed() -> bool:
    return importlib.util.find_spec("tensorrt_rtx_bindings") is not None


@functools.cache
def _start() -> tuple[Any, Any, Any]:
    import tensorrt_rtx_libs  # noqa: F401, I001 (it loads the libraries of the bindings)
    import tensorrt_rtx_bindings as trt

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                _errors.append(" ".join(message.split()))

    logger = Logger()
    return trt, logger, trt.Builder(logger)


def version() -> str:
    return str(_start()[0].__version__)


def _network_and_parser() -> tuple[Any, Any]:
    trt, logger, builder = _start()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return network, trt.OnnxParser(network, logger)


def knows(op_type: str) -> bool:
    """Whether the parser has an importer for the op."""
    _network, parser = _network_and_parser()
    return bool(parser.supports_operator(op_type))


def refusal(
    model: onnx.ModelProto | os.PathLike[str] | str,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> str | None:
    """Why the whole model does not build as one engine, or None if it does.

    Inputs with open sizes are built for their ``shapes``.
    """
    builder = _start()[2]
    network, parser = _network_and_parser()
    _errors.clear()
    if isinstance(model, onnx.ModelProto):
        is_parsed = parser.parse(model.SerializeToString())
    else:
        is_parsed = parser.parse_from_file(os.fspath(model))
    if not is_parsed:
        return "the parser: " + " ".join(str(parser.get_error(0)).split())
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        guessed = [_OPEN_SIZE if size < 0 else size for size in tensor.shape]
        shape = list((shapes or {}).get(tensor.name, guessed))
        profile.set_shape(tensor.name, shape, shape, shape)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        causes = (line for line in _errors if _NO_DRIVER not in line)
        return f"the builder: {next(causes, 'no engine')}"
    return None


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("models", nargs="+")
    command.add_argument("--data", help="an .npz file, for the sizes of the inputs")
    arguments = command.parse_args()
    arrays = np.load(arguments.data) if arguments.data else {}
    sizes = {name: array.shape for name, array in arrays.items()}
    refusals = {path: refusal(path, sizes) for path in arguments.models}
    for path, why in refusals.items():
        print(f"{path}: {why or 'builds'}", file=sys.stderr if why else sys.stdout)
    sys.exit(any(refusals.values()))
