"""Replaying a step as a CUDA Graph. The null device counts launches, and computes nothing."""

import warnings

import numpy as np
import pytest

import ampc
from models import samples
from tests.helpers import parse, relative_error
from tests.null_device import counting
from tests.runtime.steps import batch, change, compiled
from tests.training.compiling import Reference, compile_step, with_weights


def counts_of_steps(network):
    reference = Reference("ort_training", network)
    options = {"loss": "cross_entropy:logits", "level": "O2"}
    step = compile_step(reference.folder / "forward.onnx", ampc.optim.AdamW(), **options)
    trainer, found = ampc.Trainer(step, "cuda", cuda_graph=True), []
    for _ in range(5):
        with counting() as counts:
            trainer.step(reference.feeds)
        found.append(counts)
    return found, len(reference.feeds)


@pytest.mark.parametrize("network", [pytest.param("conv", marks=pytest.mark.slow), "transformer"])
def test_once_captured_a_step_is_one_launch(null_device, network):
    steps, inputs = null_device.call(counts_of_steps, network)
    assert all(counts["launches"] > 50 for counts in steps[:2])  # one for each set of buffers
    assert steps[1]["copies_to_device"] == inputs  # so no kernel's upload was captured
    for counts in steps[2:]:
        assert (counts["graph_launches"], counts["launches"]) == (1, 0)
        assert (counts["copies_to_device"], counts["copies_to_host"]) == (inputs, 2)


def with_other_batches():
    trainer = ampc.Trainer(compiled(), "cuda", cuda_graph=True)
    launched = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for feeds in (batch(), batch(), batch(5), [batch()] * 2, batch(5), batch()):
            with counting() as counts:
                trainer.step(feeds)
            launched.append(counts["graph_launches"])
    return launched[2:], [str(warning.message) for warning in caught]


def test_other_shapes_and_micro_batches_run_as_usual_and_are_named_once(null_device):
    launched, said = null_device.call(with_other_batches)
    assert launched == [0, 0, 0, 1]
    assert len(said) == 2
    assert "first one's shapes" in said[0] and "micro-batches" in said[1]


def replay_a_broadcast_product():
    model = parse("g (float[2, 3, 5, 4] x) => (float[2, 3, 5, 4] y) { y = MatMul(x, w) }")
    step = compile_step(with_weights(model, w=(3, 4, 4)), loss="mse:y")
    feeds = dict.fromkeys(("x", "labels"), np.zeros((2, 3, 5, 4), np.float32))
    ampc.Trainer(step, "cuda", cuda_graph=True).step(feeds)


def test_a_kernel_that_uploads_is_refused(null_device):
    with pytest.raises(ampc.AmpcError, match=r"cannot replay this step: .* broadcasts its batch"):
        null_device.call(replay_a_broadcast_product)


def test_what_cannot_be_replayed_is_refused_at_once():
    with pytest.raises(ampc.AmpcError, match=r"Dropout node .* same numbers on every step"):
        ampc.Trainer(compiled(samples.mlp()), cuda_graph=True)
    with pytest.raises(ampc.AmpcError, match=r"Loop node .* has the host decide"):
        ampc.Trainer(compiled(samples.loop(), loss="mse:y"), cuda_graph=True)
    with pytest.raises(ampc.AmpcError, match="needs the device cuda, not cpu"):
        ampc.Trainer(compiled(), "cpu", cuda_graph=True)


@pytest.mark.gpu
def test_on_a_gpu_a_replayed_run_follows_a_plain_one():
    step = compiled(level="O2", init_loss_scaling=128)
    replayed, plain = (ampc.Trainer(step, "cuda", cuda_graph=on) for on in (True, False))
    start = plain.parameters()
    for seed in range(12):
        feeds = batch(seed=seed)
        feeds["x"] *= np.float32(np.inf if seed in (3, 8) else 1)
        assert replayed.step(feeds).found_inf == plain.step(feeds).found_inf
        replayed.evaluate(batch())
    assert relative_error(change(replayed, start), change(plain, start)) < 1e-2
