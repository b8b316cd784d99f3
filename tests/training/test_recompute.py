"""Recomputation: the same step, which keeps less for its backward pass."""

import json

import numpy as np
import onnx
import pytest

import ampc
from ampc.step.step import Step
from models import samples
from tests.helpers import parse, relative_error
from tests.runtime.steps import same_bits
from tests.training.compiling import Reference, Run, compile_step, with_weights

WIDTH = 16


def stack(layers=8, rows="n", dropout=False):
    """Residual blocks, each with a layer eight times as wide."""
    block = """p{i} = MatMul(h{i}, up{i})  a{i} = Tanh(p{i})  d{i} = {drop}(a{i}{settings})
        q{i} = MatMul(d{i}, down{i})  h{j} = Add(h{i}, q{i}) """
    drop, settings = ("Dropout", ", ratio, on") if dropout else ("Sigmoid", "")
    body = "".join(block.format(i=i, j=i + 1, drop=drop, settings=settings) for i in range(layers))
    model = parse(f"""g (float[{rows}, {WIDTH}] h0) => (float[{rows}, {WIDTH}] h{layers})
        <float ratio = {{0.5}}, bool on = {{1}}> {{ {body} }}""")
    random = np.random.default_rng(0)
    for i in range(layers):
        up, down = random.standard_normal((2, WIDTH, 8 * WIDTH)) / 8
        with_weights(model, **{f"up{i}": up, f"down{i}": down.T})
    return model, f"mse:h{layers}"


def rows_for_stack(rows):
    random = np.random.default_rng(1)
    return {name: random.standard_normal((rows, WIDTH), np.float32) for name in ("h0", "labels")}


def both(model, **options):
    kept = compile_step(model, **options)
    amp_options = {key: options.pop(key) for key in ("level", "dtype", "target") if key in options}
    amp = ampc.decorate(ampc.optim.SGD(0.1), **amp_options)
    return kept, amp.minimize(model, probe=False, recompute=True, **options)


@pytest.mark.parametrize("settings", [{"level": "O0"}, {"level": "O2", "dtype": "bfloat16"}])
def test_the_gradients_keep_their_bits_and_dropout_its_masks(settings):
    model, loss = stack(4, dropout=True)
    kept, recomputed = both(model, loss=loss, **settings)
    counts = [[n.op_type for n in step.model.graph].count for step in (kept, recomputed)]
    assert counts[1]("Tanh") > counts[0]("Tanh")
    assert counts[1]("Dropout") == counts[0]("Dropout")
    trainers = [ampc.Trainer(step, "cpu") for step in (kept, recomputed)]
    drawn = [[trainer.gradients(rows_for_stack(8)) for _ in "12"] for trainer in trainers]
    assert all(same_bits(*pair) for pair in zip(*drawn, strict=True))
    assert not same_bits(*drawn[0])
    assert trainers[0].evaluate(rows_for_stack(8)) == trainers[1].evaluate(rows_for_stack(8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "network"),
    [("ort_training", "conv"), ("ort_training", "transformer"), ("torch_joint", "transformer")],
)
def test_recorded_networks_train_as_before_and_load_on_cuda(source, network, null_device, tmp_path):
    reference = Reference(source, network)
    options = {"weights": reference.weights} if source == "torch_joint" else {}
    file = reference.folder / ("joint.onnx" if options else "forward.onnx")
    steps = both(file, level="O2", **options or {"loss": "cross_entropy:logits"})
    assert steps[1].manifest.recomputes
    steps[1].save(tmp_path / "step.onnx")
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    assert null_device.plan(tmp_path / "step.onnx", reference.feeds)["cpu_float_ops"] == {}
    runs = [Run(steps[0]), Run(Step.load(tmp_path / "step.onnx"))]
    assert not any(run.step(reference.feeds) for run in runs)
    assert relative_error(runs[1].gradients(), runs[0].gradients()) < 1e-3


@pytest.mark.parametrize("rows", [pytest.param("n", marks=pytest.mark.slow), 2**14])
def test_the_runtime_neither_merges_it_back_nor_runs_it_early(rows, null_device, tmp_path):
    model, loss = stack(rows=rows)
    plans = []
    for step in both(model, loss=loss, level="O2"):
        step.save(tmp_path / "step.onnx")
        plans.append(null_device.plan(tmp_path / "step.onnx", rows_for_stack(2**14)))
    kept, recomputed = plans
    assert recomputed["peak_mb"] < 0.5 * kept["peak_mb"]
    assert kept["traffic_mb"] < recomputed["traffic_mb"] < 1.4 * kept["traffic_mb"]
    assert recomputed["copies_to_host"] == kept["copies_to_host"]


def test_compile_prints_the_peak_that_it_expects(cli, tmp_path):
    model, loss = stack(layers=4)
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "batch.npz", h0=rows_for_stack(2048)["h0"])
    command = ["compile", tmp_path / "model.onnx", "-o", tmp_path / "s.onnx", "--loss", loss]
    command += ["--level", "O0"]
    assert "memory  " not in cli(*command).stdout
    command += ["--data", tmp_path / "batch.npz"]
    assert "MB at the peak of training on a GPU, with a batch of 2048 x 16" in cli(*command).stdout
    kept, recomputed = (
        json.loads(cli(*command, "--json", *flag).stdout)["peak_bytes"]
        for flag in ([], ["--recompute"])
    )
    wide = 2048 * 8 * WIDTH * 4  # each layer keeps two of these, and its gradient needs a few
    assert 8 * wide < kept < 13 * wide
    assert recomputed < kept - 4 * wide


@pytest.mark.parametrize("name", ["loop", "add_weight"])
def test_a_model_with_nothing_to_gain_is_left_alone_and_says_so(name):
    kept, recomputed = both(getattr(samples, name)(), loss="mse:y")
    assert recomputed.manifest.fingerprint == kept.manifest.fingerprint
    assert "nothing is recomputed" in str(recomputed.report)


@pytest.mark.slow
@pytest.mark.webgpu
def test_on_webgpu():
    model, loss = stack(3)
    steps = both(model, loss=loss, level="O2", target="webgpu")
    assert steps[1].manifest.recomputes
    kept, recomputed = (ampc.Trainer(s, "webgpu").gradients(rows_for_stack(8)) for s in steps)
    assert relative_error(recomputed, kept) < 1e-3
