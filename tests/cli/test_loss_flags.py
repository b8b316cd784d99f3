"""The losses' options as flags and as keys of a settings file."""

import json

import numpy as np
import onnx
import pytest

import ampc
from ampc.step.step import Step
from tests.helpers import parse
from tests.training.test_class_losses import language_model, minimize
from tests.training.test_own_losses import FEEDS, LOSS, two_heads


def test_flags_give_the_step_of_the_keywords(cli, tmp_path):
    onnx.save(language_model(), model := tmp_path / "model.onnx")
    (tmp_path / "hooks.py").write_text("def halve(name, gradient):\n    return gradient / 2\n")
    flags = "--loss causal_lm:y --class-axis 2 --class-weights 1,2,3,4,5 --stop-gradient h"
    flags += f" --callback {tmp_path}/hooks.py:halve --level O0 --optimizer sgd --lr 0.1"
    cli("compile", model, "-o", tmp_path / "step.onnx", *flags.split())
    step = minimize(
        model,
        "causal_lm:y",
        class_weights=np.arange(1, 6),
        stop_gradient="h",
        callbacks=[lambda name, gradient: gradient / 2],
    )
    assert Step.load(tmp_path / "step.onnx").manifest == step.manifest


def test_a_settings_file_finds_its_loss_model_and_a_run_evaluates_in_fp32(cli, tmp_path):
    onnx.save(two_heads(), model := tmp_path / "model.onnx")
    onnx.save(parse(LOSS), tmp_path / "loss.onnx")
    np.savez(data := tmp_path / "data.npz", **FEEDS)
    (config := tmp_path / "compile.toml").write_text('loss = "loss.onnx"\nprobe = false')
    cli("compile", model, "-o", step := tmp_path / "step.onnx", "--config", config)
    flags = ("--data", data, "--eval-data", data, "--log", log := tmp_path / "log.jsonl")
    cli("train", step, *flags, "--device", "cpu", "--no-use-fp16-test")  # its one step overflows
    exact = ampc.Trainer(minimize(model, tmp_path / "loss.onnx"), "cpu").evaluate(FEEDS)
    last = json.loads(log.read_text().splitlines()[-1])
    assert last["eval_loss"] == pytest.approx(exact.loss, rel=1e-6)
