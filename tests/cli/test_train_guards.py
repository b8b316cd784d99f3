"""Runs that would otherwise go wrong without a word."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ampc
from ampc.data.dataset import Dataset
from ampc.support.errors import AmpcError
from ampc.trainer.loop import sole_use_of
from tests.helpers import parse

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def step_of(rows):
    model = parse(
        f"""g (float[{rows},2] x, float[2,2] mask, float heat) => (float[{rows},2] y)
        <float[2,2] W = {{1, 2, 3, 4}}> {{ w = Mul(W, mask) v = Mul(w, heat) y = MatMul(x, v) }}"""
    )
    return ampc.decorate(ampc.optim.SGD(0.01), level="O0").minimize(model, "mse:y")


def shard(rows, **given):
    fixed = {"mask": np.tril(np.ones((2, 2), np.float32)), "heat": np.float32(1)}
    return {"x": normal(rows, 2), "labels": normal(rows, 2)} | fixed | given


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(cli):
    step_of("n").save("step.onnx")
    np.savez("data.npz", **shard(8))

    def run(*flags, status=0):
        words = "train step.onnx --device=cpu --data data.npz --checkpoint=run --log=log.jsonl"
        outcome = cli(*words.split(), "--batch-size=4", *flags)
        assert outcome.status == status, outcome.stderr
        return outcome.stderr

    return run


def data_set(rows, shards, note=pytest.fail):
    Path("data").mkdir(exist_ok=True)
    for number, arrays in enumerate(shards):
        np.savez(f"data/{number}.npz", **arrays)
    return Dataset([Path("data")], step_of(rows).data_inputs, note)


def an_epoch(data):
    return [data.take(rows) for rows in data.pieces(data.order(0, seed=1), 2)]


def test_a_folder_takes_one_run_at_a_time(train):
    train("--steps=1")
    before = [Path(name).read_bytes() for name in ("log.jsonl", "run/checkpoint.safetensors")]
    with sole_use_of(Path("run")):
        assert "another run is using the checkpoint folder run" in train("--steps=2", status=2)
    assert before == [Path(n).read_bytes() for n in ("log.jsonl", "run/checkpoint.safetensors")]
    assert "warning" not in train("--steps=2")


def test_other_data_of_the_same_size_is_noticed(train):
    train("--steps=1")
    os.utime("data.npz", (0, 0))
    assert "warning" not in train("--steps=3")
    np.savez("data.npz", **shard(8))
    assert "data.npz is not the data of the run that is resumed" in train("--steps=4")


def test_steps_at_a_rate_of_zero_are_announced(train):
    assert "warning" not in train("--steps=4", "--schedule=cosine")
    assert "2 of the 2 steps to come will change nothing" in train("--steps=6")
    assert "warning" not in train("--steps=8", "--schedule=cosine")
    assert json.loads(Path("log.jsonl").read_text().splitlines()[-1])["learning_rate"] > 0
    assert "1 of the 3 steps" in train("--steps=11", "--total-steps=10")
    assert "resumes at a learning rate of 0" in train("--steps=12", "--lr=0")


@pytest.mark.parametrize(
    ("batch", "rows", "files"), [(1, 1, 5), (3, 3, 4), (2, 2, 5), (2, 2, 1), (1, 2, 3), ("n", 2, 3)]
)
def test_every_row_of_every_file_is_used_and_a_mask_stays_whole(batch, rows, files):
    shards = [shard(rows) for _ in range(files)]
    batches = an_epoch(data_set(batch, shards))

    def pairs(parts):
        return sorted(np.concatenate([np.hstack([p["x"], p["labels"]]) for p in parts]).tolist())

    assert pairs(batches) == pairs(shards)
    assert all(np.array_equal(batch["mask"], shards[0]["mask"]) for batch in batches)


def test_a_value_that_differs_between_files_stays_with_its_batch_or_is_refused():
    shards = [shard(3, heat=np.float32(n), mask=normal(2, 2)) for n in range(4)]
    batches = sorted(an_epoch(data_set(3, shards)), key=lambda batch: batch["heat"])
    np.testing.assert_equal(batches, shards)
    with pytest.raises(AmpcError, match="differs from file to file"):
        data_set("n", shards)


def test_data_in_a_folder_that_is_not_read_is_named():
    Path("data/more").mkdir(parents=True)
    np.savez("data/more/0.npz", **shard(2))
    notes = []
    assert data_set("n", [shard(3)], notes.append).rows == 3
    assert len(notes) == 1
    assert "more" in notes[0]
