"""State that is updated in place, and the memory that a Trainer's sessions share."""

import gc
import signal

import numpy as np
import pytest

import ampc
from ampc import optim
from ampc.runtime.executor import Executor
from ampc.runtime.session import RunError
from ampc.step.step import Step
from ampc.trainer import in_place
from tests.helpers import ROOT, parse
from tests.null_device import counting
from tests.runtime.steps import batch, compiled, normalized, same_bits
from tests.training.compiling import compile_step, with_weights

CLIPPED = optim.AdamW(0.01, grad_clip=optim.ClipGradByGlobalNorm(0.1))


def overwriting(step, device="cpu"):
    """A Trainer that treats this small state as it does a large one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "SMALL_STATE", 0)
        return ampc.Trainer(step, device)


def state_of(trainer):
    return {name: trainer._read(name).copy() for name in trainer._step.state}


def single_copies(trainer):
    now = trainer._now
    return {name for name, buffer in now.current.items() if now.spare[name] is buffer}


@pytest.mark.filterwarnings("ignore::ampc.AmpcWarning")
@pytest.mark.parametrize(
    ("optimizer", "settings", "device"),
    [
        (CLIPPED, {"level": "O2", "init_loss_scaling": 128}, "cpu"),
        (optim.Momentum(0.1, weight_decay=0.1, use_multi_tensor=False), {"level": "O0"}, "cpu"),
        (optim.SGD(0.1), {"level": "O2", "dtype": "bfloat16", "master_weight": False}, "cpu"),
        pytest.param(optim.Momentum(0.1), {"target": "webgpu"}, "webgpu", marks=pytest.mark.webgpu),
    ],
)
def test_in_place_gives_the_bits_of_two_copies(optimizer, settings, device, tmp_path):
    step = compiled(normalized(), optimizer, **settings)
    one, two = overwriting(step, device), ampc.Trainer(step, device)
    held = {span.tensor for _, span in step.manifest.held()}
    assert not single_copies(two)
    assert single_copies(one) >= {n for n in held if device == "cpu" or n.endswith("velocity")}
    overflowing = batch() | {"x": batch()["x"] * np.float32("inf")}
    for feeds in (batch(), overflowing, [batch(seed=1), batch(seed=2)], [overflowing], batch()):
        assert repr(one.step(feeds)) == repr(two.step(feeds))
        assert same_bits(state_of(one), state_of(two))
    one.save(tmp_path)
    one.step(batch())
    one.load(tmp_path)
    assert one.step(batch()) == two.step(batch())
    assert same_bits(state_of(one), state_of(two))


def test_a_released_step_is_updated_in_place_too():
    folder = ROOT / "tests" / "released" / "0.1.0"
    step = Step.load(folder / "encoder-o2.step.onnx")
    one, two = overwriting(step), ampc.Trainer(step, "cpu")
    assert single_copies(one) == {span.tensor for _, span in step.manifest.held()}
    feeds = {name: array[:4] for name, array in np.load(folder / "encoder.npz").items()}
    assert [one.step(feeds) for _ in "123"] == [two.step(feeds) for _ in "123"]
    assert one.applied_steps and same_bits(state_of(one), state_of(two))


def test_state_that_another_result_still_reads_keeps_its_second_copy():
    model = parse("""g (float[4] x, float rate, float[4] w, float[4] before) => (
            float loss, float[4] w_grad, float[4] w_next, float[4] before_next) {
        y = Mul(x, w)
        loss = ReduceSum<keepdims = 0>(y)
        w_grad = Identity(x)
        move = Mul(rate, w_grad)
        w_next = Sub(w, move)
        before_next = Add(before, w)
    }""")
    start = {"w": np.ones(4, np.float32), "before": np.zeros(4, np.float32)}
    with pytest.warns(ampc.AmpcWarning, match="its own update"):
        state = {"w": "w_next", "before": "before_next"}
        step = compile_step(model, weights=start, state=state, level="O0")
    trainer, feeds = overwriting(step), {"x": np.ones(4, np.float32), "rate": 0.25}
    assert single_copies(trainer) == {"before"}
    trainer.step(feeds)
    trainer.step([feeds])
    assert (trainer._read("w")[0], trainer._read("before")[0]) == (0.5, 1.75)


def during_the_optimizer(monkeypatch, action):
    run_bound = Executor.run_bound

    def disturbed(self, *arguments):
        fetched = run_bound(self, *arguments)
        if "optimizer" in self.what:
            action()
        return fetched

    monkeypatch.setattr(Executor, "run_bound", disturbed)


def test_ctrl_c_waits_for_the_update_and_a_bad_batch_changes_nothing(monkeypatch):
    step = compiled(level="O0")
    trainer, calm = overwriting(step), ampc.Trainer(step, "cpu")
    calm.step(batch())
    with pytest.raises(ampc.AmpcError):
        trainer.step(batch() | {"labels": np.zeros(3, np.int64)})
    during_the_optimizer(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.step(batch())
    assert trainer.steps == 1
    assert same_bits(state_of(trainer), state_of(calm))


def test_a_half_written_state_is_refused_until_a_checkpoint_is_loaded(monkeypatch, tmp_path):
    def fail():
        raise RunError("out of memory")

    trainer = overwriting(compiled(level="O0"))
    trainer.save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RunError):
        during_the_optimizer(patch, fail)
        trainer.step(batch())
    for use, argument in (
        (trainer.step, batch()),
        (trainer.evaluate, batch()),
        (trainer.save, tmp_path),
    ):
        with pytest.raises(ampc.AmpcError, match="half written"):
            use(argument)
    trainer.load(tmp_path)
    assert trainer.step(batch()) == overwriting(compiled(level="O0")).step(batch())


def wide(**options):
    """Two weights of 4 MiB, and on 2048 rows activations of 8 MiB each."""
    model = parse("""g (float[n, 1024] x) => (float[n, 1024] y) {
        p = MatMul(x, first)  h = Tanh(p)  y = MatMul(h, second)
    }""")
    with_weights(model, first=(1024, 1024), second=(1024, 1024))
    return compile_step(model, optim.AdamW(), loss="mse:y", level="O0", **options)


def reserved_mib():
    """On the null device: by a Trainer, its steps and its evaluation, and by a second Trainer."""
    feeds = dict.fromkeys(("x", "labels"), np.zeros((2048, 1024), np.float32))
    step, found = wide(freeze=["second"]), []
    for _ in "12":
        gc.collect()
        with counting() as created:
            trainer = ampc.Trainer(step, "cuda")
        with counting() as stepped:
            trainer.step(feeds)
        with counting() as evaluated:
            trainer.evaluate(feeds)
        found.append([c["peak_reserved_bytes"] / 2**20 for c in (created, stepped, evaluated)])
        del trainer
    return found


@pytest.mark.slow
def test_on_cuda_the_state_is_held_once_and_evaluation_reserves_nothing(null_device):
    for created, stepped, evaluated in null_device.call(reserved_mib):
        assert created < 24  # a weight and its two moments are 12
        assert stepped > 24  # so the first Trainer gave its memory back
        assert evaluated < 1


def test_a_frozen_weight_that_sessions_share_has_its_values():
    step, random = wide(freeze=["second"]), np.random.default_rng(0)
    feeds = {name: random.standard_normal((2, 1024), np.float32) for name in ("x", "labels")}
    trainer = ampc.Trainer(step, "cpu")
    expected = ampc.Trainer(wide(), "cpu").evaluate(feeds).loss
    assert trainer.evaluate(feeds).loss == pytest.approx(expected, rel=1e-6)
    assert trainer.step(feeds).loss == pytest.approx(expected, rel=1e-6)
    assert list(trainer._frozen._buffers) == ["second"]
