import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ampc
from ampc.support.errors import AmpcError
from models import samples
from tests.helpers import ROOT, relative_error
from tests.runtime.steps import batch, compiled, normalized, same_bits, trainer_of

FIXTURES = ROOT / "tests" / "fixtures"
KEY = "ampc.checkpoint"


def run(trainer, seeds):
    for seed in seeds:
        trainer.step(batch(seed=seed))
    return trainer


@pytest.fixture
def saved(tmp_path):
    run(trainer_of(), range(3)).save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    "settings",
    [
        {"level": "O2", "init_loss_scaling": 2**19, "incr_every_n_steps": 3},
        {"level": "O1", "init_loss_scaling": 2**19, "decr_every_n_nan_or_inf": 2},
        {"level": "O2", "dtype": "bfloat16"},
    ],
)
def test_a_resumed_run_ends_with_the_same_bytes(tmp_path, settings):
    step = compiled(normalized(), ampc.optim.AdamW(ampc.optim.Cosine(0.01, 12)), **settings)
    run(ampc.Trainer(step, "cpu"), range(12)).save(tmp_path / "straight")
    for stop in (1, 7):
        run(ampc.Trainer(step, "cpu"), range(stop)).save(tmp_path / "half", {"row": stop})
        resumed = ampc.Trainer(step, "cpu")
        assert resumed.load(tmp_path / "half") == {"row": stop}
        run(resumed, range(stop, 12)).save(tmp_path / "resumed")
        assert (tmp_path / "resumed").read_bytes() == (tmp_path / "straight").read_bytes()


@pytest.mark.parametrize("settings", [{"level": "O0"}, {"level": "O2", "dtype": "bfloat16"}])
def test_it_outlives_packing_level_and_dtype(saved, tmp_path, settings):
    other = trainer_of(optimizer=ampc.optim.AdamW(0.01, use_multi_tensor=False), **settings)
    other.load(saved)
    other.save(tmp_path / "again")
    assert same_bits(load_file(tmp_path / "again"), load_file(saved))
    assert (other.steps, other.loss_scale) == (3, 1)
    expected = run(trainer_of(), range(5)).parameters()
    assert relative_error(run(other, (3, 4)).parameters(), expected) < 5e-3


def test_it_holds_parameters_under_their_own_names(saved):
    stored, parameters = load_file(saved), run(trainer_of(), range(3)).parameters()
    assert same_bits({name: stored[name] for name in parameters}, parameters)
    assert stored["ampc/moment2/fc1.weight"].shape == (16, 32)


def test_a_rate_that_was_set_is_kept_until_the_step_is_compiled_with_another(tmp_path):
    trainer = trainer_of()
    trainer.learning_rate = 0.5
    trainer.save(tmp_path)
    for compiled_rate, expected in ((0.01, 0.5), (0.02, 0.02)):
        resumed = trainer_of(optimizer=ampc.optim.AdamW(compiled_rate))
        resumed.load(tmp_path)
        assert resumed.learning_rate == expected


def edit_record(path, **changes):
    with safe_open(path, "numpy") as file:
        record = json.loads(file.metadata()[KEY])
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    save_file(tensors, path, {KEY: json.dumps(record | changes)})


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (flip_last_bit, "damaged: its contents do not match"),
        (lambda path: edit_record(path, steps=4), "damaged: its contents do not match"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged or truncated"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: edit_record(path, format=2), "format 2, newer than this ampc reads"),
        (lambda path: save_file({"w": np.ones(1)}, path), "not an ampc checkpoint"),
        (lambda path: trainer_of(normalized()).save(path), "another model: it lacks 'fc1"),
        (lambda path: trainer_of(samples.mlp()).save(path), "another model: the graph"),
        (
            lambda path: trainer_of(optimizer=ampc.optim.Momentum(0.1)).save(path),
            "another optimizer: it was written by momentum",
        ),
    ],
)
def test_refusals_give_the_reason_and_change_nothing(saved, spoil, words):
    spoil(saved)
    trainer = trainer_of()
    start = trainer.parameters()
    with pytest.raises(AmpcError, match=words):
        trainer.load(saved)
    assert same_bits(trainer.parameters(), start)


def test_a_state_that_is_not_finite_never_replaces_a_good_checkpoint(saved):
    good, trainer = saved.read_bytes(), trainer_of(optimizer=ampc.optim.SGD(3e38), level="O0")
    trainer.step(batch() | {"x": batch()["x"] * 1000})
    with pytest.raises(AmpcError, match="is no longer finite"):
        trainer.save(saved)
    assert saved.read_bytes() == good


def test_it_is_never_written_over_the_step(tmp_path):
    compiled().save(tmp_path / "step.onnx")
    with pytest.raises(AmpcError, match="refusing to write over the input"):
        ampc.Trainer(tmp_path / "step.onnx", "cpu").save(tmp_path / "step.safetensors")


def test_the_files_of_the_first_release_still_open(tmp_path):
    """Never regenerate these files; add new ones beside them."""
    stored = load_file(FIXTURES / "checkpoint_format1.safetensors")
    trainer = ampc.Trainer(FIXTURES / "step_format1.onnx", "cpu")
    fresh = trainer.evaluate(batch(64)).loss
    trainer.load(FIXTURES / "checkpoint_format1.safetensors")
    assert trainer.steps == 40
    assert all(np.array_equal(a, stored[name]) for name, a in trainer.parameters().items())
    assert not trainer.step(batch()).found_inf
    assert not trainer.step([batch(), batch()]).found_inf
    assert trainer.evaluate(batch(64)).loss < 0.7 * fresh
    trainer.export(tmp_path / "trained.onnx")
    recompiled = trainer_of(normalized(), level="O1")
    recompiled.load(FIXTURES / "checkpoint_format1.safetensors")
    assert recompiled.evaluate(batch(64)).loss < 0.7 * fresh
