"""Compiling small steps, and running them as any runtime would: without the Trainer."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ampc
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from tests.helpers import GOLDEN, TRAINING_GRAPHS

NETWORKS = ("mlp", "conv", "transformer")
_FOR_MINIMIZE = {
    "loss", "weights", "train", "freeze", "grad", "state", "ignore_index", "label_smoothing",
    "data", "probe", "class_weights",
}  # fmt: skip


def compile_step(model, optimizer=None, **options):
    """``options`` are those of ``decorate`` and ``minimize`` together. Nothing is probed."""
    later = {key: options.pop(key) for key in _FOR_MINIMIZE & options.keys()}
    later.setdefault("probe", "data" in later)
    return ampc.decorate(optimizer or ampc.optim.SGD(0.1), **options).minimize(model, **later)


class Run:
    """Feeds a step its own outputs, under true rounding. The graph alone must do the skipping."""

    def __init__(self, step, target="cuda"):
        self.manifest = step.manifest
        self.state = {name: tensor.numpy() for name, tensor in step.state.items()}
        outputs = [value.name for value in step.model.graph.outputs]
        model = step.cut([*outputs, *self.manifest.inner_tensors()])
        self._runner = Runner(model, emulating(target))
        self.outputs = {}

    def step(self, feeds):
        """Returns whether the step was skipped."""
        self.outputs = self._runner.run(self.state | feeds)
        self.state = {now: self.outputs[then] for now, then in self.manifest.state.items()}
        return bool(self.outputs[self.manifest.found_inf])

    @property
    def loss(self):
        return float(self.outputs[self.manifest.loss])

    @property
    def scale(self):
        return self.state[self.manifest.loss_scale]

    def parameters(self):
        return {name: p.view(self.state[p.state]) for name, p in self.manifest.parameters.items()}

    def gradients(self):
        """Those of the last step."""
        return {
            name: p.view(self.outputs[p.gradient.tensor], p.gradient)
            for name, p in self.manifest.parameters.items()
        }

    def all_but_the_scaler(self):
        """As bytes, so that equal means bit-identical."""
        counters = self.manifest.counters
        scaler = {self.manifest.loss_scale, counters.get("good_steps"), counters.get("bad_steps")}
        return {
            name: np.asarray(array, np.float32).tobytes()
            for name, array in self.state.items()
            if name not in scaler
        }


def gradients_of(step, feeds):
    run = Run(step)
    assert not run.step(feeds)
    return run.gradients()


def with_fed_gradients(start):
    """A training graph whose gradients are its inputs ``NAME_grad``."""
    arrays = {name: np.array(values, np.float32) for name, values in start.items()}
    graph = helper.make_graph(
        [helper.make_node("ReduceSum", [next(iter(arrays))], ["loss"], keepdims=0)],
        "fed",
        [_float(f"{name}_grad", array.shape) for name, array in arrays.items()],
        [_float("loss", [])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def as_feeds(gradients):
    return {f"{name}_grad": np.array(values, np.float32) for name, values in gradients.items()}


def with_weights(model, seed=0, **shapes):
    """``model`` with more initializers: random ones of these shapes, or these arrays."""
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        array = random.standard_normal(shape) / 2 if isinstance(shape, tuple) else np.array(shape)
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model


def golden_cases(name):
    cases = json.loads((GOLDEN / f"{name}.json").read_text())["cases"]
    return {case["name"]: case for case in cases}


class Reference:
    """One of the recorded networks."""

    def __init__(self, source, network):
        self.folder = TRAINING_GRAPHS / source / network
        arrays = dict(np.load(self.folder / "reference.npz"))
        self.loss = float(arrays["loss"])
        self.feeds, self.weights, self.gradients, self.after_one_step = (
            {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            for prefix in ("feed/", "param/", "grad/", "after_one_step/")
        )
        self.learning_rate = float(arrays.get("learning_rate", 0))


def _float(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
