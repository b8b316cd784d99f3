"""The four files that docs/architecture.md shows do what it says."""

import sys
import types

import numpy as np
import pytest

import ampc
from ampc.rewrite.rule import REWRITES
from tests.conversion.judging import convert, decisions, normal, with_weights
from tests.helpers import doc_blocks, parse

REWRITE, RULE, GRADIENT, TARGET = doc_blocks("docs/architecture.md")


def test_the_rewrite():
    model = parse("g (float[4] x) => (float[4] y) { a = Relu(x) b = Relu(a) y = Neg(b) }")
    exec(REWRITE, {})
    try:
        simplified = ampc.run_passes(model, "simplify").model
    finally:
        del REWRITES["relu-of-relu"]
    assert [node.op_type for node in simplified.graph.node] == ["Relu", "Neg"]


def test_the_safety_rule():
    text = "g (float[4, 4] x) => (float[4, 4] y) { t = Tan(x) a = Abs(t) y = MatMul(a, w) }"
    exec(RULE, {})
    found = decisions(convert(with_weights(parse(text), w=(4, 4)), probe=False))
    assert (found["a"], found["y"][0]) == (("float32", "pole"), "float16")


def test_the_gradient():
    text = """<ir_version: 10, opset_import: ["": 21, "example": 1]>
        g (float[4] x) => (float[4] y) <float[4] c> { c = example.Cube(w) y = Mul(c, x) }"""
    model = with_weights(parse(text), w=np.arange(4.0))
    amp = ampc.decorate(ampc.optim.SGD(0.1), level="O0")
    with pytest.raises(ampc.AmpcError, match="Cube"):
        amp.minimize(model, "mse:y", train=["w"])
    exec(GRADIENT, {})
    assert list(amp.minimize(model, "mse:y", train=["w"]).manifest.parameters) == ["w"]


def test_the_target(monkeypatch):
    module = types.ModuleType("ampc.targets.tiny")
    exec(TARGET, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr("ampc.support.settings.TARGETS", ("cuda", "tiny"))
    text = """g (float[4, 8] x) => (float[4, 1] y) <int64[1] last = {1}> { h = MatMul(x, w)
        e = Einsum<equation = "ij,jk">(h, w) p = MatMul(e, w) y = ReduceSum(p, last) }"""
    model = with_weights(parse(text), w=(8, 8))
    result = convert(model, target="tiny", data={"x": normal(4, 8)})
    assert [decisions(result)[name][1] for name in "hey"] == ["list", "kernel", "accumulation"]
    assert result.report.passed
