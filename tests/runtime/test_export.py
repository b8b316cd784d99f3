import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ampc
from ampc.support.errors import AmpcWarning
from models import samples
from tests.runtime.steps import batch, normalized, same_bits, trainer_of


def weights_of(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("build", [samples.mlp, normalized])
def test_the_export_is_the_model_that_evaluation_measures(tmp_path, build):
    trainer, path = trainer_of(build(), level="O0"), tmp_path / "trained.onnx"
    for seed in range(5):
        trainer.step(batch(seed=seed))
    trainer.export(path)
    onnx.checker.check_model(path, full_check=True)
    model, original, feeds = onnx.load(path), build(), batch(20, seed=9)
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert [n.op_type for n in model.graph.node] == [n.op_type for n in original.graph.node]
    stored = weights_of(path)
    assert same_bits({name: stored[name] for name in trainer.parameters()}, trainer.parameters())
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    logits = np.concatenate([session.run(None, {"x": row[None]})[0] for row in feeds["x"]])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(20), feeds["labels"]]
    assert trainer.evaluate(feeds).loss == pytest.approx(losses.mean(), rel=1e-5)


def test_running_statistics_are_exported_and_averaged_over_micro_batches(tmp_path):
    trainer, parts = trainer_of(normalized(), level="O0"), [batch(4), batch(12, seed=1)]
    hidden = np.concatenate([part["x"] for part in parts]) @ trainer.parameters()["w"]
    trainer.step(parts)
    trainer.export(tmp_path / "trained.onnx")
    mean = weights_of(tmp_path / "trained.onnx")["mean"]
    np.testing.assert_allclose(mean, 0.1 * hidden.mean(0), atol=1e-6)


def test_export_converts(tmp_path):
    trainer = trainer_of(samples.mlp())
    trainer.step(batch())
    trainer.export(tmp_path / "half.onnx", dtype="fp16")
    expected = trainer.parameters()["fc1.weight"].astype(np.float16)
    np.testing.assert_array_equal(weights_of(tmp_path / "half.onnx")["fc1.weight"], expected)


def test_frozen_weights_are_exact_while_their_source_can_be_found(tmp_path):
    source, path, out = tmp_path / "conv.onnx", tmp_path / "step.onnx", tmp_path / "out.onnx"
    onnx.save(samples.conv(), source)
    exact = weights_of(source)["fc.weight"]
    amp = ampc.decorate(ampc.optim.SGD(0.1), level="O2")
    step = amp.minimize(source, loss="cross_entropy:logits", freeze=["fc.*"])
    step.save(path)

    def exported(step, **options):
        ampc.Trainer(step, "cpu").export(out, **options)
        return weights_of(out)["fc.weight"]

    with warnings.catch_warnings(action="error", category=AmpcWarning):
        np.testing.assert_array_equal(exported(step), exact)
        np.testing.assert_array_equal(exported(path), exact)
        moved = source.rename(tmp_path / "moved.onnx")
        np.testing.assert_array_equal(exported(path, source=moved), exact)
    onnx.save(samples.conv(seed=1), source)
    with pytest.warns(AmpcWarning, match="'fc.weight' are exported as rounded to float16"):
        np.testing.assert_array_equal(exported(path), exact.astype(np.float16))
