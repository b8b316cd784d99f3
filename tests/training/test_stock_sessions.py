"""A step must be right in a session with ONNX Runtime's default optimizations."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import pytest

import ampc
from tests.helpers import parse, relative_error
from tests.training.compiling import compile_step

RANDOM = np.random.default_rng(0)
GELU = """s = MatMul(x, w) p = Pow(s, three) a = Mul(p, k) b = Add(s, a) c = Mul(b, root)
    t = Tanh(c) u = Add(t, one) h = Mul(s, half) y = Mul(h, u)"""
NUMBERS = """<float three = {3}, float k = {0.044715}, float root = {0.7978846}, float one = {1},
    float half = {0.5}, bool on = {1}, int64[3] same = {0, 0, -1}, int64[1] a0 = {0},
    int64[1] a2 = {2}, int64 two = {2}, int64 single = {1}>"""


def normal(*shape):
    return np.asarray(RANDOM.standard_normal(shape), np.float32)


def model_of(x, y, body, **shapes):
    model = parse(f"g (float{x} x) => (float{y} y) {NUMBERS} {{ {body} }}", 17)
    weights = (onnx.numpy_helper.from_array(normal(*s), name) for name, s in shapes.items())
    model.graph.initializer.extend(weights)
    return model


def stock(step, folder, batch, runs=1, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    """The loss and the next state of each run, all from the first state."""
    step.save(folder / "step.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    session = ort.InferenceSession(folder / "step.onnx", options, ["CPUExecutionProvider"])
    feeds = batch | {name: tensor.numpy() for name, tensor in step.state.items()}
    names = [step.manifest.loss, *step.manifest.state.values()]
    return [dict(zip(names, session.run(names, feeds), strict=True)) for _ in range(runs)]


@pytest.mark.parametrize(
    ("x", "y", "body"),
    [
        ((4, 3, 3), (4, 3), "h = Tanh(x) t = Transpose<perm=[0,2,1]>(h) y = MatMul(t, w)"),
        ((3, 3), (3,), "t = Transpose(x) h = Mul(t, three) y = MatMul(h, w)"),
        ((3,), (), GELU),
    ],
)
def test_optimizing_does_not_change_a_step(tmp_path, x, y, body):
    model = model_of(list(x), list(y) or "", body, w=(3,))
    step, batch = compile_step(model, loss="mse:y", level="O0"), {"x": normal(*x)}
    (exact,) = onnx.reference.ReferenceEvaluator(model).run(None, batch)
    batch["labels"] = normal(*y)
    loss = pytest.approx(np.mean((exact - batch["labels"]) ** 2), rel=1e-4)
    (plain,) = stock(step, tmp_path, batch, level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    (optimized,) = stock(step, tmp_path, batch)
    assert relative_error(optimized, plain) < 1e-5
    trainer = ampc.Trainer(step, "cpu")
    assert [optimized["loss"], trainer.evaluate(batch).loss, trainer.step(batch).loss] == [loss] * 3


def test_a_frozen_layer_keeps_its_dropout(tmp_path):
    body = "h = Tanh(x) d = Dropout(h, half, on) y = MatMul(d, w)"
    step = compile_step(model_of("[n,8]", "[n,2]", body, w=(8, 2)), loss="mse:y", level="O0")
    batch = {"x": normal(16, 8), "labels": normal(16, 2)}
    assert len({float(run["loss"]) for run in stock(step, tmp_path, batch, runs=3)}) == 3
    trainer = ampc.Trainer(step, "cpu")
    expected = np.mean((np.tanh(batch["x"]) @ trainer.parameters()["w"] - batch["labels"]) ** 2)
    assert trainer.evaluate(batch).loss == pytest.approx(expected, rel=1e-5)


def test_a_product_after_a_transposed_batch_does_not_crash_the_process(tmp_path):
    body = """a = MatMul(x, w) h = Tanh(a) r = Reshape(h, same) b = Transpose<perm=[1,0,2]>(r)
        y = MatMul(b, head)"""
    for name, x, y in (("open", "[t,n,32]", "[n,t,8]"), ("fixed", "[5,3,32]", "[3,5,8]")):
        model = model_of(x, y, body, w=(32, 32), head=(32, 8))
        for level in ("O1", "O2"):
            compile_step(model, loss="mse:y", level=level).save(tmp_path / f"{name}{level}.onnx")
    load = """import sys, onnxruntime
for path in sys.argv[1:]: onnxruntime.InferenceSession(path, providers=['CPUExecutionProvider'])"""
    assert subprocess.run([sys.executable, "-c", load, *tmp_path.glob("*.onnx")]).returncode == 0


@pytest.mark.parametrize(
    "reader",
    [
        "v = Unsqueeze(u, a0) all, y = LSTM<hidden_size=2>(v, W, R)",
        "v = Gemm(u, m) y = Unsqueeze(v, a0)",
        "t = Transpose<perm=[1,0]>(u) v = Gemm<transA=1>(t, m) y = Unsqueeze(v, a0)",
    ],
)
def test_a_rank_that_an_op_demands_need_not_be_declared(reader):
    """PyTorch exports squeeze(dim) as an If, whose branches differ in rank."""
    branching = """s = Shape(h) d = Gather(s, two) c = Equal(d, single) u = If(c) <
        then_branch = a () => (float[] p) { p = Squeeze(h, a2) },
        else_branch = b () => (float[] q) { q = Identity(h) }>"""
    shapes = {"w": (4, 4, 1), "W": (1, 8, 4), "R": (1, 8, 2), "m": (4, 2)}
    models = [
        model_of("[n,4,t]", "[1,n,2]", f"h = Conv(x, w) {squeeze} {reader}", **shapes)
        for squeeze in (branching, "u = Squeeze(h, a2)")
    ]
    models[1].graph.ClearField("initializer")
    models[1].graph.initializer.extend(models[0].graph.initializer)
    batch = {"x": normal(3, 4, 1), "labels": normal(1, 3, 2)}
    got, expected = (
        ampc.Trainer(compile_step(model, loss="mse:y", level="O0"), "cpu").gradients(batch)
        for model in models
    )
    assert "w" in got
    assert relative_error(got, expected) < 1e-5
