"""Steps with each kind of loss run on the GPU providers."""

import numpy as np
import pytest

import ampc
from tests.helpers import parse, relative_error
from tests.training import test_class_losses as classes
from tests.training import test_own_losses as own

WEIGHTS = {"class_weights": [1, 2, 3, 4, 5], "label_smoothing": 0.1}
CASES = {
    "causal_lm": lambda: (
        classes.language_model(),
        "causal_lm:y",
        WEIGHTS,
        {"x": classes.TOKENS, "labels": classes.TOKENS},
    ),
    "class_axis": lambda: (
        classes.language_model(),
        "cross_entropy:y",
        {"class_axis": 1},
        {"x": classes.TOKENS, "labels": classes.TOKENS[::-1]},
    ),
    "its own": lambda: (
        own.with_loss(f"{own.ENTROPY}>(z, labels, k) loss = Identity(e)"),
        "loss",
        {},
        own.BATCH,
    ),
    "a loss model": lambda: (own.two_heads(), parse(own.LOSS), {}, own.FEEDS),
}


def run(case, device, target):
    """The gradients, and the losses of each way to run the step."""
    model, loss, options, batch = CASES[case]()
    amp = ampc.decorate("sgd", level="O2", init_loss_scaling=8, target=target)
    trainer = ampc.Trainer(amp.minimize(model, loss, probe=False, **options), device)
    gradients = trainer.gradients(batch)
    losses = [trainer.evaluate(batch, use_fp16_test=low).loss for low in (True, False)]
    return trainer.device, gradients, [*losses, trainer.step([batch, batch]).loss]


@pytest.mark.parametrize("case", CASES)
def test_cuda_takes_the_step(null_device, case):
    assert null_device.call(run, case, "cuda", "cuda")[0] == "cuda"


@pytest.mark.slow
@pytest.mark.webgpu
@pytest.mark.parametrize("case", CASES)
def test_webgpu_agrees_with_its_emulation(case):
    (_, gradients, losses), emulated = (run(case, d, "webgpu") for d in ("webgpu", "cpu"))
    assert relative_error(gradients, emulated[1]) < 1e-2
    np.testing.assert_allclose(losses, emulated[2], rtol=5e-3)
