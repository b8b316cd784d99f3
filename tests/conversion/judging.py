"""Judging a converted model with as little of ampc as possible."""

import functools
import os
import warnings

import numpy as np
import onnx
import onnxruntime as ort

import ampc
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from tests.conversion.rounding import with_rounding
from tests.helpers import relative_error

DTYPES = ("float16", "bfloat16")
FUSING_ATTENTION = ("attention", "masked-attention")
TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}


WEBGPU = "WebGpuExecutionProvider"


@functools.cache
def webgpu_adapter():
    import onnxruntime_ep_webgpu as plugin

    if all(device.ep_name != WEBGPU for device in ort.get_ep_devices()):
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == WEBGPU)


def session(model, provider="CPUExecutionProvider", optimize=True):
    """``model`` is a ModelProto or a path."""
    options, providers = ort.SessionOptions(), [provider]
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if provider == WEBGPU:
        options.add_provider_for_devices([webgpu_adapter()], {})
        providers = None
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    started = ort.InferenceSession(source, options, providers, enable_fallback=0)
    assert started.get_providers()[0] == provider, f"{provider} did not start"
    started.disable_fallback()
    return started


def load_error(model, provider):
    try:
        session(model, provider)
    except Exception as error:
        return " ".join(str(error).split())[-300:]
    return None


def outputs_of(running, feeds):
    names = [output.name for output in running.get_outputs()]
    return dict(zip(names, running.run(None, feeds), strict=True))


def run_fp32(model, feeds):
    """Plain ONNX Runtime, for models that hold no 16-bit value."""
    return outputs_of(session(model, optimize=False), feeds)


def run_rounded(model, feeds):
    """In ampc's own emulator, to which its search tunes. Judge a conversion by ``judged_error``."""
    return Runner(load_normalized(model), emulating()).run(feeds)


def run_independently(model, feeds):
    """In an emulator that is not ampc's."""
    wide = {name: a.astype(np.float32) if a.dtype == np.float16 else a for name, a in feeds.items()}
    return run_fp32(with_rounding(model), wide)


def run_on_webgpu(model, feeds):
    """On real fp16 kernels, as a user's own session would."""
    return outputs_of(session(model, WEBGPU), feeds)


def worst_error(outputs, expected):
    """The largest relative error of a float output. Infinite if any other output differs."""
    return max(
        relative_error(outputs[name], array)
        if array.dtype.kind == "f"
        else (0.0 if np.array_equal(outputs[name], array) else np.inf)
        for name, array in expected.items()
    )


def judged_error(model, feeds, expected):
    """The worst output's error in the worse of two emulators: ampc's, and one that is not."""
    return max(worst_error(run(model, feeds), expected) for run in (run_rounded, run_independently))


def convert(model, *arguments, **options):
    """A conversion that is checked for validity, and whose warnings are only in its report."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ampc.AmpcWarning)
        result = ampc.convert(model, *arguments, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def decisions(result):
    """Each node's precision and cause, by the name of its first result as the model spelled it."""
    rows = [row for row in result.report.nodes if row.cause]
    return {row.result.split("/")[0]: (row.precision, row.cause) for row in reversed(rows)}


def lowered(result):
    return {name for name, (precision, _) in decisions(result).items() if precision in DTYPES}


def with_weights(model, seed=0, **weights):
    """Adds initializers: an array, or a shape to fill with small random numbers."""
    rng = np.random.default_rng(seed)
    for name, given in weights.items():
        array = rng.normal(size=given) / np.sqrt(given[0]) if isinstance(given, tuple) else given
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
