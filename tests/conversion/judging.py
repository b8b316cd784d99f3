"""Judging a converted model with as little of ampc as possible."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort

import ampc
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner

DTYPES = ("float16", "bfloat16")
TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}


def session(model, provider="CPUExecutionProvider", optimize=True):
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=0)


def load_error(model, provider):
    try:
        session(model, provider)
    except Exception as error:
        return " ".join(str(error).split())[-300:]
    return None


def run_fp32(model, feeds):
    """Plain ONNX Runtime, for models that hold no 16-bit value."""
    running = session(model, optimize=False)
    names = [output.name for output in running.get_outputs()]
    return dict(zip(names, running.run(None, feeds), strict=True))


def run_rounded(model, feeds):
    return Runner(load_normalized(model), emulating()).run(feeds)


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
