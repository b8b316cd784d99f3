"""Predicting, a user's metric, keeping the best weights, and stopping early."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import ampc
from models.decoders import decoder
from tests.finetuning.bases import batch, classifier, compiled, cross_entropy, logits_of, normal
from tests.finetuning.test_caches import whole
from tests.helpers import relative_error

METRICS = """
import numpy as np

def spread(outputs, data):
    return {"rows": len(data["labels"]), "spread": np.ptp(outputs["logits"])}

def broken(outputs, data):
    return outputs["logit"]
"""
HELD_OUT = batch() | {"x": normal(6, 3, 32, seed=1)}
"""Unrelated to the training rows, so its loss soon rises."""


@pytest.fixture(scope="module")
def step():
    return compiled(classifier(), lora=ampc.LoRA(rank=4), rate=0.05)


@pytest.fixture
def train(cli, step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step.save("step.onnx")
    np.savez("data.npz", **batch())
    np.savez("held_out.npz", **HELD_OUT)
    Path("metrics.py").write_text(METRICS)

    def run(flags, status=0):
        given = f"train step.onnx --device cpu --data data.npz --eval-data held_out.npz {flags}"
        outcome = cli(*given.split())
        assert outcome.status == status, outcome.stderr
        return outcome

    return run


def logged(key):
    records = map(json.loads, Path("log.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def test_predict_gives_the_outputs_in_either_precision_with_no_labels():
    model, feeds = classifier(), {"x": batch()["x"]}
    trainer, exact = ampc.Trainer(compiled(model, level="O1"), "cpu"), logits_of(model, feeds)
    assert 1e-5 < relative_error(trainer.predict(feeds), {"logits": exact}) < 1e-2
    assert relative_error(trainer.predict(feeds, use_fp16_test=False), {"logits": exact}) < 1e-6
    while not trainer.applied_steps:
        trainer.step(batch())
    loss = cross_entropy(trainer.predict(feeds, use_fp16_test=False)["logits"], batch()["labels"])
    assert loss == pytest.approx(trainer.evaluate(batch(), use_fp16_test=False).loss)


def test_predict_also_gives_an_output_that_the_loss_does_not_read():
    model = classifier()
    model.graph.output.append(onnx.helper.make_tensor_value_info("pooled", 1, ["n", 32]))
    outputs = ampc.Trainer(compiled(model), "cpu").predict(batch())
    assert {name: array.shape for name, array in outputs.items()} == {
        "logits": (6, 5),
        "pooled": (6, 32),
    }


def test_a_language_model_has_a_perplexity_and_predicts_without_its_cache():
    model = decoder(layers=1)
    trainer = ampc.Trainer(compiled(model, "causal_lm:logits", train=["head"]), "cpu")
    feeds = whole(model, "separate")
    result = trainer.evaluate(feeds)
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    assert relative_error(trainer.predict(feeds), {"logits": logits_of(model, feeds)}) < 1e-5


def test_a_metric_sees_all_batches_at_once(step):
    def hits(outputs, data):
        return (outputs["logits"].argmax(1) == data["labels"]).sum()

    result = ampc.Trainer(step, "cpu").evaluate([batch(), batch(rows=9)], metric=hits)
    assert result.metrics == {"hits": pytest.approx(result.accuracy * 15)}
    assert result.perplexity is None
    with pytest.raises(ampc.AmpcError, match="must return a number or a dict of numbers, not str"):
        ampc.Trainer(step, "cpu").evaluate(batch(), metric=lambda *_: "good")


def test_the_run_stops_early_and_exports_its_best_weights(train):
    flags = "--epochs 50 --keep-best --patience 3 --log log.jsonl --export best.onnx"
    summary = json.loads(train(f"{flags} --save-adapter adapter --report run.html --json").stdout)
    losses = logged("eval_loss")
    assert summary["stopped_early"] and summary["steps"] == np.argmin(losses) + 4 == len(losses)
    assert summary["best"] == {"monitor": "loss", "figure": min(losses), "step": len(losses) - 3}
    logits = logits_of(onnx.load("best.onnx"), HELD_OUT)
    assert cross_entropy(logits, HELD_OUT["labels"]) == pytest.approx(min(losses), rel=1e-4)
    again = ampc.Trainer(compiled(classifier(), weights="adapter"), "cpu")
    assert again.evaluate(HELD_OUT).loss == pytest.approx(min(losses), rel=1e-5)
    assert len(logged("grad_norm")) == len(losses) and min(logged("grad_norm")) > 0
    assert "Gradient norm" in Path("run.html").read_text()


@pytest.mark.slow
def test_a_resumed_run_remembers_its_best_and_its_patience(train):
    flags = "--keep-best --patience 3 --monitor min:spread --metric metrics.py:spread --json"
    whole_run = json.loads(train(f"{flags} --epochs 50 --export whole.onnx").stdout)
    flags += " --checkpoint run --log log.jsonl"
    train(f"{flags} --epochs {whole_run['steps'] - 1}")
    for _ in range(2):  # the second takes no step
        resumed = json.loads(train(f"{flags} --epochs 50 --export resumed.onnx").stdout)
        assert (resumed["steps"], resumed["best"]) == (whole_run["steps"], whole_run["best"])
        assert Path("resumed.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert resumed["best"]["figure"] == min(logged("eval_metric_spread"))
    assert set(logged("eval_metric_rows")) == {6}
    assert "is forgotten" in train("--keep-best --monitor accuracy --checkpoint run").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep-best --monitor acuracy", "no 'acuracy' to monitor; did you mean 'accuracy'"),
        ("--metric metrics.py:broken", "the metric 'broken' failed: KeyError"),
        ("--monitor loss", "--monitor needs --keep-best or --patience"),
        ("--patience 0", "patience must be a whole number of at least 1"),
        ("--save-adapter data.npz", "saved as a folder, and data.npz is a file"),
    ],
)
def test_mistakes_are_found_before_the_first_step(train, flags, message):
    assert message in " ".join(train(f"{flags} --log log.jsonl", status=2).stderr.split())
    assert not Path("log.jsonl").exists()


def test_flags_and_a_settings_file_give_the_same_adapters(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    Path("job.toml").write_text('new_head = {logits = 3}\n[lora]\nrank = 2\ntargets = ["up"]\n')
    command = shlex.split(
        "compile model.onnx --loss cross_entropy:logits --level O0 --lora-alpha 4"
    )
    cli(*command, *shlex.split("-o flags.onnx --lora up --lora-rank 2 --new-head logits=3"))
    cli(*command, "-o", "file.onnx", "--config", "job.toml")
    Path("passes.toml").write_text(cli(*command, "--config", "job.toml", "--print-pipeline").stdout)
    cli("run-passes", "model.onnx", "-o", "passes.onnx", "--passes", "passes.toml")
    assert len({Path(f"{name}.onnx").read_bytes() for name in ("flags", "file", "passes")}) == 1
    lora = ampc.Trainer("flags.onnx", "cpu")._manifest.lora
    assert (lora.rank, lora.alpha, list(lora.modules), lora.heads) == (2, 4, ["body.up"], ("head",))
