"""Habits of other converters and optimizers, whose models ONNX Runtime accepts."""

import numpy as np

from ampc.graph.io.load import load_model
from ampc.graph.normalize import normalize
from ampc.graph.verify import verify
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from tests.helpers import parse


def run(proto, x):
    model = load_model(proto)
    normalize(model)
    verify(model)
    return Runner(model, emulating()).run({"x": np.float32([x])})["y"].item()


def test_a_node_may_be_named_after_its_result():
    text = """g (float[1] x) => (float[1] y) {
        [low] low = Cast<to = 10>(x)
        [y] y = Cast<to = 1>(low)
    }"""
    assert run(parse(text), 2049) == 2048


def test_the_runtimes_own_domain_need_not_be_imported():
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (float[1] x) => (float[1] y) { y = com.microsoft.Gelu(x) }"""
    assert run(parse(text), 10) == 10
