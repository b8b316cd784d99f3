"""Losses that a graph or a second model computes: how they split, evaluate and export."""

import numpy as np
import onnx
import pytest

import ampc
from tests.helpers import parse, relative_error
from tests.training.compiling import with_weights
from tests.training.test_class_losses import minimize, trainer_of

RANDOM = np.random.default_rng(0)
LABELS = np.array([[1, -100, -100], [-100] * 3, [0, 2, 3], [3, 1, -100]])
BATCH = {"x": RANDOM.standard_normal((4, 3, 4)), "labels": LABELS, "mask": 1.0 * (LABELS >= 0)}
PARTS = [{name: rows[a:b] for name, rows in BATCH.items()} for a, b in ((1, 2), (0, 1), (2, 4))]
ENTROPY = "z = Transpose<perm=[0, 2, 1]>(y) e = SoftmaxCrossEntropyLoss<ignore_index=-100"
MASKED = (
    "q = Mul(y, y) r = ReduceSum<keepdims=0>(q, last) m = Mul(r, mask) s = ReduceSum<keepdims=0>(m)"
)


def with_loss(tail):
    model = parse(f"""g (float[b, 3, 4] x, int64[b, 3] labels, float[b, 3] mask) => (float loss)
        <float one = {{1}}, int64[1] last = {{-1}}, int64[1] first = {{0}},
         int64[2] flat = {{-1, 12}}, float[4] k = {{1, 2, 3, 4}}> {{ y = MatMul(x, w) {tail} }}""")
    return with_weights(model, w=(4, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tail",
    [
        f"{ENTROPY}>(z, labels) loss = Identity(e)",
        f"{ENTROPY}>(z, labels, k) d = ReduceL2<keepdims=0>(w) loss = Add(e, d)",
        f"{MASKED} n = ReduceSum<keepdims=0>(mask) c = Max(n, one) loss = Div(s, c)",
        f"{MASKED} n = ReduceSum<keepdims=0>(mask) c = Reciprocal(n) loss = Mul(c, s)",
    ],
    ids=["cross-entropy", "weighted with decay", "floored count", "reciprocal"],
)
def test_parts_weigh_by_their_counted_labels(tail):
    step = minimize(with_loss(tail), "loss", train=["w"])
    whole, split = (ampc.Trainer(step, device="cpu") for _ in range(2))
    assert split.evaluate(PARTS).loss == pytest.approx(whole.evaluate(BATCH).loss, rel=1e-5)
    assert split.step(PARTS).loss == pytest.approx(whole.step(BATCH).loss, rel=1e-5)
    assert relative_error(split.parameters()["w"], whole.parameters()["w"]) < 1e-6


def test_parts_of_other_lengths_weigh_by_their_elements():
    model = parse("g (float[b, s, 4] x) => (float[b, s, 4] y) { y = MatMul(x, w) }")
    trainer = trainer_of(with_weights(model, w=np.eye(4)), "mse:y", train=["w"])
    parts = [{"x": np.ones((1, n, 4)) * n, "labels": np.zeros((1, n, 4))} for n in (1, 3)]
    assert trainer.step(parts).loss == pytest.approx((1 * 1 + 3 * 9) / 4)


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (f"{MASKED} loss = Identity(s)", "a sum over the batch"),
        ("q = Mul(y, y) m = ReduceMean<keepdims=0>(q) loss = Sqrt(m)", "other than a mean"),
        (f"{MASKED} n = ReduceSum<keepdims=0>(r) loss = Div(s, n)", "other than a mean"),
        (
            f"{ENTROPY}>(z, labels) m = ReduceMean<keepdims=0>(y) loss = Add(e, m)",
            "different counts",
        ),
        ("f = Reshape(y, flat) p = Gemm<transB=1>(f, f) loss = ReduceMean<keepdims=0>(p)", "pairs"),
        (
            "m = ReduceMean(y, first) d = Sub(y, m) q = Mul(d, d) loss = ReduceMean<keepdims=0>(q)",
            "a statistic of the whole batch",
        ),
    ],
)
def test_splitting_warns_where_it_changes_the_loss(tail, reason, recwarn):
    trainer = trainer_of(with_loss(tail), "loss", train=["w"])
    trainer.step(BATCH)
    assert not recwarn
    trainer.step(PARTS[1:])
    trainer.step(PARTS[1:])
    assert [reason in str(w.message) for w in recwarn] == [True]


def two_heads():
    text = """g (float[n, 4] x) => (float[n, 3] y, float[n, 4] z)
        { y = MatMul(x, w) z = MatMul(x, v) }"""
    return with_weights(parse(text), w=(4, 3), v=(4, 4))


LOSS = """l (float[r, 3] y, float[r, 4] z, float[r, 4] x, float[r, 3] target) => (float[1, 1] cost)
    <float[3] w = {1, 2, 3}> {
    d = Sub(y, target)  q = Mul(d, d)  k = Mul(q, w)  a = ReduceMean(k)
    e = Sub(z, x)  f = Abs(e)  b = ReduceMean(f)  cost = Add(a, b) }"""
FEEDS = {"x": RANDOM.standard_normal((5, 4)), "target": RANDOM.standard_normal((5, 3))}


def test_a_loss_model_is_differentiated_and_left_out_of_the_export(tmp_path):
    trainer = trainer_of(two_heads(), parse(LOSS))
    (x, target), start = FEEDS.values(), trainer.parameters()
    apart, moved = x @ start["w"] - target, x @ start["v"] - x
    expected = {"w": x.T @ (2 * apart * [1, 2, 3]) / 15, "v": x.T @ np.sign(moved) / 20}
    assert start.keys() == expected.keys()
    assert relative_error(trainer.gradients(FEEDS), expected) < 1e-5
    loss = np.mean(apart**2 * [1, 2, 3]) + np.abs(moved).mean()
    assert trainer.step(FEEDS).loss == pytest.approx(loss, rel=1e-5)
    trainer.export(tmp_path / "trained.onnx")
    graph = onnx.load(tmp_path / "trained.onnx").graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["x", "y", "z"]
    assert [node.op_type for node in graph.node] == ["MatMul", "MatMul"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("l (float[r, 3] out) => (float c) { c = ReduceSum<keepdims=0>(out) }", "reads none"),
        ("l (float[r, 5] y) => (float c) { c = ReduceSum<keepdims=0>(y) }", "takes 'y' as"),
        ("l (float[r, 3] y) => (float[r, 3] c) { c = Abs(y) }", "must be one float"),
        (
            "l (float[r, 3] y) => (float[r, 3] a, float[r, 3] b) { a = Abs(y) b = Neg(y) }",
            "one output",
        ),
    ],
)
def test_a_loss_model_that_does_not_fit_is_refused(text, message):
    with pytest.raises(ampc.AmpcError, match=message):
        minimize(two_heads(), parse(text))


@pytest.mark.parametrize(
    ("model", "loss", "batch", "level"),
    [
        (two_heads, lambda: parse(LOSS), FEEDS, "O2"),
        (two_heads, lambda: "cross_entropy:y", {"x": FEEDS["x"], "labels": [0, 1, 2, 0, 1]}, "O1"),
        (
            lambda: with_loss(f"{ENTROPY}>(z, labels) loss = Identity(e)"),
            lambda: "loss",
            BATCH,
            "O2",
        ),
    ],
    ids=["a loss model", "built in", "its own"],
)
def test_evaluation_in_fp32_follows_the_weights(model, loss, batch, level, tmp_path):
    amp = ampc.decorate(ampc.optim.SGD(0.1), level=level, init_loss_scaling=8)
    amp.minimize(model(), loss(), probe=False).save(tmp_path / "step.onnx")
    trainer = ampc.Trainer(tmp_path / "step.onnx", device="cpu")
    before = trainer.evaluate(batch, use_fp16_test=False)
    trainer.step(batch)
    exact = trainer_of(model(), loss(), weights=trainer.parameters()).evaluate(batch)
    after = trainer.evaluate(batch, use_fp16_test=False)
    assert (after.loss, after.accuracy) == (pytest.approx(exact.loss, rel=1e-6), exact.accuracy)
    assert trainer.evaluate(batch).loss != pytest.approx(exact.loss, rel=1e-6)
    assert after.loss < before.loss
