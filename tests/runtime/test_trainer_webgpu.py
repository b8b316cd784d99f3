"""Training on WebGPU, whose kernels truly compute in fp16."""

import numpy as np
import onnx
import pytest

import ampc
from ampc.runtime.devices import resolve_device
from models import samples
from tests.helpers import parse, relative_error
from tests.runtime.steps import batch, compiled, normalized, same_bits
from tests.training.compiling import NETWORKS, Reference, compile_step, with_weights

pytestmark = pytest.mark.webgpu


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_skips_backs_off_and_learns(network, level):
    reference = Reference("ort_training", network)
    step = compile_step(
        reference.folder / "forward.onnx",
        ampc.optim.AdamW(0.01),
        loss="cross_entropy:logits",
        level=level,
        target="webgpu",
        init_loss_scaling=2.0**30,
    )
    trainer, feeds = ampc.Trainer(step, "webgpu"), reference.feeds
    start = trainer.parameters()
    while not all(np.isfinite(g).all() for g in trainer.gradients(feeds).values()):
        scale = trainer.loss_scale
        assert trainer.step(feeds).found_inf
        assert trainer.loss_scale == scale / 2 >= 2**10
    assert trainer.steps >= 8
    assert same_bits(trainer.parameters(), start)
    assert 1e-5 < relative_error(trainer.gradients(feeds), reference.gradients) < 1e-2
    losses = [trainer.step(feeds).loss for _ in range(12)]
    assert trainer.applied_steps >= 10
    assert losses[0] == pytest.approx(reference.loss, rel=1e-2)
    assert losses[-1] < 0.8 * losses[0]


def test_state_stays_on_the_device_and_a_run_resumes(tmp_path):
    step = compiled(normalized(), level="O2", target="webgpu")
    first, second = ampc.Trainer(step, "webgpu"), ampc.Trainer(step, "webgpu")
    assert (first.device, first.emulated) == ("webgpu", False)
    first.step([batch(seed=1), batch(seed=2)])
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert first.step(batch()) == second.step(batch())
    assert same_bits(first.parameters(), second.parameters())
    buffers = (*first._now.current.values(), *first._stepper.average.means.values())
    assert {buffer.value.device_name() for buffer in buffers} == {"webgpu"}
    emulated = ampc.Trainer(step, "cpu")
    first.save(tmp_path / "checkpoint")
    emulated.load(tmp_path / "checkpoint")
    assert first.evaluate(batch()).loss == pytest.approx(emulated.evaluate(batch()).loss, rel=1e-2)


def test_dropout_draws_a_new_mask_on_each_step():
    step = compiled(samples.mlp(), ampc.optim.SGD(0.0), level="O2", target="webgpu")
    trainer = ampc.Trainer(step, "webgpu")
    assert len({trainer.step(batch()).loss for _ in range(3)}) == 3
    assert trainer.evaluate(batch()) == trainer.evaluate(batch())


@pytest.mark.parametrize("network", ["conv", "transformer"])
def test_a_step_for_another_target_runs_too(network):
    reference = Reference("ort_training", network)
    options = {"loss": "cross_entropy:logits", "level": "O2", "init_loss_scaling": 1024}
    trainer = ampc.Trainer(compile_step(reference.folder / "forward.onnx", **options), "webgpu")
    assert relative_error(trainer.gradients(reference.feeds), reference.gradients) < 1e-2


def test_bfloat16_is_refused():
    with pytest.raises(ampc.AmpcError, match="WebGPU has no bfloat16"):
        ampc.Trainer(compiled(dtype="bfloat16"), "webgpu")


def test_train_names_the_adapter_and_exports_for_the_target(cli, tmp_path):
    compiled(level="O2", target="webgpu").save(tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **batch(16))
    run = cli(
        *("train", tmp_path / "step.onnx", "--data", tmp_path / "data.npz", "--device", "webgpu"),
        *("--batch-size", 8, "--export", tmp_path / "out.onnx", "--export-dtype", "float16"),
    )
    assert run.status == 0, run.stderr
    assert "in float16 on WebGPU" in run.stdout
    assert ("software adapter" in run.stdout) == resolve_device("webgpu", "webgpu").is_software
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "out.onnx").metadata_props}
    assert '"target":"webgpu"' in metadata["ampc.precision"]


@pytest.mark.parametrize(
    ("attributes", "x", "w", "y"),
    [
        (
            "group = 2, strides = [2, 1], pads = [1, 1, 1, 1]",
            (2, 2, 6, 5),
            (4, 1, 3, 3),
            (2, 4, 3, 5),
        ),
        ("strides = [2, 1, 2]", (1, 2, 4, 3, 5), (2, 2, 2, 2, 3), (1, 2, 2, 2, 2)),
    ],
)
def test_gradients_that_its_transposed_convolution_gets_wrong(attributes, x, w, y):
    text = f"g (float{list(x)} x) => (float[] y) {{ h = Mul(x, v) y = Conv<{attributes}>(h, w) }}"
    model, random = with_weights(parse(text), v=x, w=w), np.random.default_rng(0)
    feeds = {"x": random.standard_normal(x, "f4"), "labels": random.standard_normal(y, "f4")}
    found, expected = (
        ampc.Trainer(compile_step(model, loss="mse:y", level="O0", target=target), device)
        for target, device in (("webgpu", "webgpu"), ("onnx", "cpu"))
    )
    assert relative_error(found.gradients(feeds), expected.gradients(feeds)) < 1e-4
