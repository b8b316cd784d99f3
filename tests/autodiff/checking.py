"""Checks a graph's gradients against central differences of what ONNX Runtime computes."""

import re
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime

from ampc.autodiff import differentiate
from ampc.graph.builder import Builder
from ampc.graph.edit import prune
from ampc.graph.io.load import load_model
from ampc.graph.io.save import to_proto
from ampc.graph.normalize import normalize
from ampc.graph.query import name_of
from ampc.graph.verify import verify
from ampc.rewrite.simplify.sweep import simplify
from tests.helpers import parse

STEP = 2.0**-9
_PROBES = 24
_TYPES = {"f": "float", "i": "int64", "b": "bool"}


@dataclass
class Case:
    """ONNX statements whose results are the values named ``y``, ``y1``, ``y2`` and so on.

    An input is a shape, which is filled with numbers and differentiated; a float array, which is
    differentiated too; an array of another type; or a list, which becomes a constant. Inputs whose
    names begin with ``x`` get symbolic sizes in the dynamic form, a new symbol for each axis.
    """

    text: str
    inputs: dict = field(default_factory=dict)
    opset: int = 21
    dynamic_axes: tuple | None = None

    def __str__(self):
        shapes = " ".join(
            str(np.shape(v) if isinstance(v, np.ndarray) else v) for v in self.inputs.values()
        )
        return re.sub(r"\s+", "", f"{self.text[:90]}|{shapes[:150]}")

    def feeds(self):
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        given = {k: v for k, v in self.inputs.items() if not isinstance(v, list)}
        return {k: spaced(rng, v) if isinstance(v, tuple) else v for k, v in given.items()}

    def proto(self, dynamic):
        def declared(name, array):
            free = range(array.ndim) if self.dynamic_axes is None else self.dynamic_axes
            dims = [
                f"{name}_{axis}" if dynamic and name[0] == "x" and axis in free else str(dim)
                for axis, dim in enumerate(array.shape)
            ]
            kind = "int32" if array.dtype == np.int32 else _TYPES[array.dtype.kind]
            return f"{kind}[{','.join(dims)}] {name}" if dims else f"{kind} {name}"

        inputs = ", ".join(declared(*item) for item in self.feeds().items())
        outputs = ", ".join(f"float[] {n}" for n in sorted(set(re.findall(r"\by\d?\b", self.text))))
        proto = parse(f"g ({inputs}) => ({outputs}) {{ {self.text} }}", self.opset)
        for name, data in self.inputs.items():
            if isinstance(data, list):
                array = np.array(data)
                array = array.astype(np.float32) if array.dtype.kind == "f" else array
                proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return proto


def case(text, opset=21, dynamic_axes=None, **inputs):
    return Case(text, inputs, opset, dynamic_axes)


def spaced(rng, shape, low=-2.0, high=2.0):
    """Distinct numbers, further than a step from each other and from round numbers' kinks."""
    count = int(np.prod(shape))
    grid = np.arange(low + 1 / 256, high, 1 / 128)
    return rng.choice(grid, count, replace=count > grid.size).reshape(shape).astype(np.float32)


def between(low, high, *shape):
    return spaced(np.random.default_rng(len(shape)), shape, low, high)


def session(proto, optimize=False, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=providers)


def normalized(proto):
    model = load_model(proto)
    normalize(model)
    return model


def with_gradients(proto, parameters, lean=True):
    """The model with outputs ``d_NAME``, for the sum of its results times inputs ``w_RESULT``."""
    model = normalized(proto)
    b = Builder(model)
    terms = []
    for value in model.graph.outputs:
        dims = None if value.shape is None else list(value.shape)
        weight = b.input(f"w_{value.name}", value.dtype, dims)
        terms.append(b.ReduceSum(weight * value, keepdims=0))
    loss = b.Sum(*terms)
    for name, gradient in differentiate(model, name_of(loss.value), parameters).items():
        b.output(b.Identity(gradient), f"d_{name}")
    prune(model.graph)
    verify(model)
    if lean:
        simplify(model)
        verify(model)
    return model


def run(model, feeds, threads=1):
    opened = session(to_proto(model), optimize=True, threads=threads)
    names = [output.name for output in opened.get_outputs()]
    return dict(zip(names, opened.run(None, feeds), strict=True))


def differences(function, feeds, name, rng):
    """Some entries of the gradient of ``function``, by flat index."""
    array, found = feeds[name], {}
    for index in rng.permutation(array.size)[:_PROBES]:
        nudge = np.zeros(array.size, np.float32)
        nudge[index] = STEP
        up, down = (np.asarray(array + sign * nudge.reshape(array.shape)) for sign in (1, -1))
        found[index] = (function(feeds | {name: up}) - function(feeds | {name: down})) / (2 * STEP)
    return found


def check(case, reference=None):
    """Check the static and the dynamic form, and return both. ``reference`` is equivalent text."""
    feeds, rng = case.feeds(), np.random.default_rng(0)
    forward = session(replace(case, text=reference or case.text).proto(dynamic=False))
    names = [output.name for output in forward.get_outputs()]
    results = dict(zip(names, forward.run(None, feeds), strict=True))
    weights = {
        f"w_{k}": np.asarray(rng.normal(size=v.shape), np.float32) for k, v in results.items()
    }

    def loss(changed):
        pairs = zip(forward.run(None, changed), weights.values(), strict=True)
        return sum((y.astype(np.float64) * weight).sum() for y, weight in pairs)

    parameters = [name for name, array in feeds.items() if array.dtype == np.float32]
    expected = {name: differences(loss, feeds, name, rng) for name in parameters}
    models = [with_gradients(case.proto(dynamic), parameters) for dynamic in (False, True)]
    for model in models:
        got = run(model, feeds | weights)
        for name, result in results.items():
            np.testing.assert_allclose(got[name], result, rtol=1e-4, atol=1e-5, err_msg=name)
        for name, entries in expected.items():
            gradient, wanted = got.get(f"d_{name}", np.zeros_like(feeds[name])), [*entries.values()]
            assert gradient.shape == feeds[name].shape, name
            margin = 2e-3 * max(1, np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(
                gradient.ravel()[list(entries)], wanted, atol=margin, err_msg=name
            )
    return models
