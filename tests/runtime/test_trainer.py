import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ampc
from ampc.graph.io.save import to_proto
from ampc.runtime.devices import emulating
from ampc.runtime.emulate import emulated
from ampc.support.errors import AmpcError
from ampc.trainer import step_graphs
from models import samples
from tests.helpers import ROOT, parse, relative_error
from tests.runtime.steps import (
    batch,
    change,
    compiled,
    normalized,
    plain_mlp,
    rows_of,
    same_bits,
    trainer_of,
)

SGD = ampc.optim.SGD(0.1)


def overflowing(feeds):
    return feeds | {"x": feeds["x"] * np.float32("inf")}


@pytest.mark.parametrize(
    ("level", "dtype"), [("O0", "float16"), ("O1", "float16"), ("O2", "bfloat16")]
)
def test_it_learns_and_says_whether_it_emulates(level, dtype):
    trainer = trainer_of(level=level, dtype=dtype)
    assert (trainer.device, trainer.emulated) == ("cpu", level != "O0")
    held_out = batch(200, seed=1000)
    before = trainer.evaluate(held_out)
    for seed in range(120):
        trainer.step(batch(32, seed))
    after = trainer.evaluate(held_out)
    assert before.accuracy < 0.3 < 0.7 < after.accuracy
    assert after.loss < before.loss / 3


@pytest.mark.parametrize("optimizer", [SGD, ampc.optim.Momentum(0.1), ampc.optim.AdamW(0.01)])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_gives_the_bits_of_the_plain_loop_without_running_its_gates(optimizer, level):
    step = compiled(normalized(), optimizer, level=level, init_loss_scaling=128)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(
        to_proto(emulated(step.model, emulating().target)).SerializeToString(),
        options,
        ["CPUExecutionProvider"],
    )
    state = {name: tensor.numpy() for name, tensor in step.state.items()}
    state = {name: a.astype("f4") if a.dtype == "f2" else a for name, a in state.items()}
    trainer, skips = ampc.Trainer(step, "cpu"), []
    for feeds in (batch(), overflowing(batch()), batch(seed=1), batch(seed=2)):
        results = session.run(list(step.manifest.state.values()), state | feeds)
        state = dict(zip(step.manifest.state, results, strict=True))
        skips.append(trainer.step(feeds).found_inf)
        assert same_bits({name: trainer._read(name) for name in state}, state)
    assert skips == [False, True, False, False]

    def gates(model):
        return [n for n in model.graph if n.op_type == "Where" and n.name.startswith("update/")]

    assert all(node.outputs[0].shape == () for node in gates(step_graphs.whole_step(step)))
    assert any(node.outputs[0].shape != () for node in gates(step.model))


def test_the_outcome_and_stop_update():
    trainer = trainer_of(init_loss_scaling=8, incr_every_n_steps=1)
    outcome = trainer.step(batch())
    assert (outcome.scaled_loss, outcome.loss_scale) == (outcome.loss * 8, 16)
    assert (outcome.found_inf, outcome.learning_rate) == (False, 0.01)
    trainer.stop_update = True
    assert trainer.step(batch()).loss_scale == 16
    outcome = trainer.step(overflowing(batch()))
    assert (outcome.found_inf, outcome.loss_scale, trainer.stop_update) == (True, 16, True)
    trainer.stop_update = False
    assert trainer.step(overflowing(batch())).loss_scale == 8
    assert (trainer.steps, trainer.applied_steps) == (4, 2)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_the_outcome_has_the_norm_of_the_gradient_before_clipping(level):
    optimizer = ampc.optim.AdamW(0.01, grad_clip=ampc.optim.ClipGradByGlobalNorm(1e-3))
    trainer = trainer_of(optimizer=optimizer, level=level)
    for feeds in (batch(), [batch(), batch()]):
        expected = np.sqrt(sum(np.square(g).sum() for g in trainer.gradients(batch()).values()))
        assert trainer.step(feeds).grad_norm == pytest.approx(expected, rel=1e-5)
    assert trainer.step(overflowing(batch())).grad_norm == np.inf


def test_the_rate_is_state_and_a_skipped_step_does_not_advance_its_schedule():
    step = compiled(optimizer=SGD, level="O0")
    trainer = ampc.Trainer(step, "cpu", schedule=lambda applied: 0.5 / (1 + applied))

    def rate_taken(feeds):
        start, gradients = trainer.parameters(), trainer.gradients(feeds)
        trainer.step(feeds)
        return -np.median(change(trainer, start)["fc2.bias"] / gradients["fc2.bias"])

    assert rate_taken(batch()) == pytest.approx(0.5, rel=1e-4)
    assert trainer.step(overflowing(batch())).found_inf
    assert rate_taken(batch()) == pytest.approx(0.25, rel=1e-4)
    trainer.learning_rate = 0.03
    assert [rate_taken(batch()) for _ in "ab"] == pytest.approx([0.03, 0.03], rel=1e-3)


def test_a_saved_step_keeps_its_schedule(tmp_path):
    compiled(optimizer=ampc.optim.SGD(ampc.optim.Linear(0.4, 4))).save(tmp_path / "step.onnx")
    trainer = ampc.Trainer(tmp_path / "step.onnx", "cpu")
    assert [trainer.step(batch()).learning_rate for _ in "ab"] == pytest.approx([0.4, 0.3])


@pytest.mark.parametrize("cuts", [(8, 16, 24), (1, 3, 20)])
@pytest.mark.parametrize(("level", "tolerance"), [("O0", 1e-5), ("O2", 3e-3)])
def test_four_micro_batches_match_one_batch_of_them_all(level, tolerance, cuts):
    optimizer = ampc.optim.Momentum(0.1, grad_clip=ampc.optim.ClipGradByGlobalNorm(0.5))
    step = compiled(optimizer=optimizer, level=level, init_loss_scaling=128)
    whole, split = ampc.Trainer(step, "cpu"), ampc.Trainer(step, "cpu")
    start = whole.parameters()
    for seed in range(3):
        feeds = batch(32, seed)
        feeds["labels"][
            [0, 2, 9, 10, 11]
        ] = -100  # so that weights are not row counts, and one is 0
        parts = [rows_of(feeds, part) for part in np.split(np.arange(32), cuts)]
        assert split.step(iter(parts)).loss == pytest.approx(whole.step(feeds).loss, rel=tolerance)
    assert split.applied_steps == 3
    assert relative_error(change(split, start), change(whole, start)) < tolerance


def test_micro_batches_of_a_training_graph_are_weighted_by_their_rows():
    step = compiled(samples.digits(), SGD, "loss", level="O0")
    whole, split = ampc.Trainer(step, "cpu"), ampc.Trainer(step, "cpu")
    start, feeds = whole.parameters(), samples.labelled_feeds("digits", 12)
    whole.step(feeds)
    split.step([rows_of(feeds, slice(2)), rows_of(feeds, slice(2, None))])
    assert relative_error(change(split, start), change(whole, start)) < 1e-5


@pytest.mark.parametrize("position", range(3))
def test_one_overflowing_micro_batch_skips_the_step_and_taints_no_other(position):
    trainer = trainer_of(normalized(), init_loss_scaling=128)
    start, parts = trainer.parameters(), [batch(seed=seed) for seed in range(3)]
    spoilt = [overflowing(p) if n == position else p for n, p in enumerate(parts)]
    assert trainer.step(spoilt).found_inf
    assert same_bits(trainer.parameters(), start)
    assert not trainer.step(parts).found_inf


def test_failed_steps_gradients_and_evaluation_leave_the_state_whole():
    disturbed, calm = trainer_of(normalized()), trainer_of(normalized())
    mismatched = batch() | {"labels": np.zeros(3, np.int64)}
    for seed in range(2):
        for feeds in (mismatched, [batch(), mismatched]):
            with pytest.raises(AmpcError):
                disturbed.step(feeds)
        disturbed.gradients(batch(seed=9))
        disturbed.evaluate(batch(seed=9))
        disturbed.parameters()["w"][:] = 0
        assert disturbed.step(batch(seed=seed)) == calm.step(batch(seed=seed))
    assert same_bits(disturbed.parameters(), calm.parameters())
    assert disturbed.evaluate(batch()) == calm.evaluate(batch())


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"x": batch()["x"]}, "lacks the input 'labels'"),
        (batch(0), "no rows"),
        ([], "at least one batch"),
        (batch()["x"], "maps input names to arrays"),
        (batch() | {"labels": np.full(8, 10)}, "holds 10, but the model has 10 classes"),
        (batch() | {"labels": np.full(8, -1)}, "holds -1"),
    ],
)
def test_bad_batches(feeds, words):
    with pytest.raises(AmpcError, match=words):
        trainer_of(level="O0").step(feeds)


def test_bad_settings():
    step = compiled(level="O0")
    with pytest.raises(AmpcError, match="takes a compiled step or its path, not ModelProto"):
        ampc.Trainer(plain_mlp())
    with pytest.raises(AmpcError, match="seed must be"):
        ampc.Trainer(step, seed=-1)
    with pytest.raises(AmpcError, match="schedule's learning rate must be"):
        ampc.Trainer(step, "cpu", schedule=lambda _: float("nan")).step(batch())


def masked_losses(trainer, count=4):
    """At a rate of 0 on one batch, losses differ by their dropout masks alone."""
    trainer.learning_rate = 0
    return [trainer.step(batch()).loss for _ in range(count)]


def test_dropout_follows_the_seed_and_is_not_replayed_after_a_resume(tmp_path):
    step = compiled(samples.mlp())
    trainer, resumed = ampc.Trainer(step, "cpu"), ampc.Trainer(step, "cpu")
    first = masked_losses(trainer)
    assert first == masked_losses(ampc.Trainer(step, "cpu"))
    trainer.save(tmp_path)
    resumed.load(tmp_path)
    others = masked_losses(resumed) + masked_losses(ampc.Trainer(step, "cpu", seed=1))
    assert len({*first, *others}) == 12


def test_graph_optimization_keeps_a_dropout_whose_mask_nothing_reads():
    model = samples.mlp()
    nodes = {node.name: node for node in model.graph.node}
    nodes["dropout"].input[0], nodes["fc1/matmul"].input[0] = "x", "kept"
    nodes["fc2/matmul"].input[0] = "active"
    assert len(set(masked_losses(trainer_of(model, level="O0")))) == 4


def test_evaluation_turns_dropout_off_and_matches_numpy():
    trainer, feeds = trainer_of(samples.mlp(), level="O0"), batch(50)
    feeds["labels"][:10] = -100
    p = trainer.parameters()
    hidden = np.maximum(feeds["x"] @ p["fc1.weight"] + p["fc1.bias"], 0)
    logits, labels = (hidden @ p["fc2.weight"] + p["fc2.bias"])[10:], feeds["labels"][10:]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(40), labels]
    result = trainer.evaluate(rows_of(feeds, part) for part in (slice(13), slice(13, None)))
    assert result.loss == pytest.approx(losses.mean(), rel=1e-5)
    assert (result.accuracy, result.rows) == ((logits.argmax(1) == labels).mean(), 50)


def test_evaluation_drops_a_dropout_that_was_rewritten_as_a_mask(tmp_path):
    model = samples.conv()  # in bfloat16 it needs an opset at which CUDA has no Dropout
    flatten = next(node for node in model.graph.node if node.op_type == "Flatten")
    model.graph.node.append(onnx.helper.make_node("Dropout", ["active", "half", "on"], ["kept"]))
    flatten.input[0] = "kept"
    for name, array in (("half", np.float32(0.5)), ("on", np.True_)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    step, feeds = compiled(model, dtype="bfloat16"), samples.labelled_feeds("conv")
    assert "RandomUniformLike" in {node.op_type for node in step.model.graph}
    step.save(tmp_path / "step.onnx")
    trainer = ampc.Trainer(tmp_path / "step.onnx", "cpu")
    expected = trainer_of(samples.conv(), level="O0").evaluate(feeds).loss
    assert trainer.evaluate(feeds).loss == pytest.approx(expected, rel=5e-3)
    assert trainer.step(feeds).loss != pytest.approx(expected, rel=5e-3)


def test_a_model_with_its_own_update_takes_micro_batches_and_checkpoints(tmp_path):
    model = parse("""g (float[batch, 16] x, float rate, float[16] w) => (
            float loss, float[16] w_grad, float[16] w_next) <int64[1] rows = {0}, float one = {1}> {
        y = Mul(x, w)
        loss = ReduceMean<keepdims = 0>(y)
        size = Size(x)  count = Cast<to = 1>(size)  each = Div(one, count)
        shape = Shape(x)  dy = Expand(each, shape)
        dw = Mul(dy, x)
        w_grad = ReduceSum<keepdims = 0>(dw, rows)
        move = Mul(rate, w_grad)
        w_next = Sub(w, move)
    }""")
    amp, start = ampc.decorate(SGD, level="O0"), {"w": np.ones(16, np.float32)}
    with pytest.warns(ampc.AmpcWarning, match="its own update"):
        step = amp.minimize(model, loss="loss", weights=start, state={"w": "w_next"})
    trainer, x = ampc.Trainer(step, "cpu"), batch()["x"]
    assert trainer.step([{"x": part, "rate": 2.0} for part in (x[:3], x[3:])]).learning_rate is None
    trainer.save(tmp_path)
    resumed = ampc.Trainer(step, "cpu")
    resumed.load(tmp_path)
    np.testing.assert_allclose(resumed.parameters()["w"], 1 - 2 * x.mean(0) / 16, rtol=1e-6)
    with pytest.raises(AmpcError, match="brought its own update"):
        trainer.learning_rate = 0.1


def test_the_examples_in_the_docs_run(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    page, names = (ROOT / "docs" / "trainer.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["result"].accuracy > 0.9
    assert (names["folder"] / "trained.fp16.onnx").exists()
