"""Models that come in 16 bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import ampc
from ampc.step.step import Step
from tests.conversion.judging import run_rounded
from tests.finetuning.bases import (
    batch,
    classifier,
    compiled,
    cross_entropy,
    exported,
    trained,
    weights_of,
)
from tests.helpers import relative_error
from tests.training.compiling import Reference

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("dtype", TYPES)
def test_it_trains_with_fp32_masters_and_is_exported_as_it_came(dtype, tmp_path):
    base, feeds = classifier(TYPES[dtype]), batch()
    trainer = trained(compiled(base, level="O2", dtype=dtype), feeds)
    masters, result = trainer.parameters(), exported(trainer, tmp_path)
    assert len(masters) == 4
    for name, master in masters.items():
        np.testing.assert_array_equal(
            weights_of(result)[name], master.astype(TYPES[dtype]), strict=True
        )
        assert not np.array_equal(master, master.astype(TYPES[dtype]))
    assert [node.op_type for node in result.graph.node] == [n.op_type for n in base.graph.node]
    assert not result.metadata_props
    wide = weights_of(exported(trainer, tmp_path, "float32"))
    assert all(np.array_equal(wide[name], master) for name, master in masters.items())


def test_its_gradient_is_that_of_the_same_numbers_in_fp32():
    twin = classifier()
    for tensor in twin.graph.initializer[1:]:
        rounded = onnx.numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    got, expected = (
        ampc.Trainer(compiled(model), "cpu").gradients(batch())
        for model in (classifier(np.float16), twin)
    )
    assert relative_error(got, expected) < 1e-6


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_frozen_base_is_stored_once_in_its_own_bits(level, tmp_path):
    base, feeds = classifier(np.float16), batch()
    compiled(base, level=level, lora=["up"], new_head={"logits": 7}).save(tmp_path / "step.onnx")
    stored = weights_of(onnx.load(tmp_path / "step.onnx")).values()
    assert [array.dtype for array in stored if array.size > 1024] == [np.float16] * 2

    trainer = trained(Step.load(tmp_path / "step.onnx"), feeds)
    result = exported(trainer, tmp_path)  # with no warning that a weight is rounded
    assert {a.dtype for a in weights_of(result).values() if a.dtype.kind == "f"} == {np.dtype("e")}
    name = "body.down.weight"
    np.testing.assert_array_equal(weights_of(result)[name], weights_of(base)[name])
    loss = cross_entropy(run_rounded(result, {"x": feeds["x"]})["logits"], feeds["labels"])
    assert loss == pytest.approx(trainer.evaluate(feeds).loss, rel=0.01)


@pytest.mark.slow
def test_a_converted_model_trains_as_its_source_does(tmp_path):
    network = Reference("ort_training", "transformer")
    source, feeds = onnx.load(network.folder / "forward.onnx"), network.feeds
    inputs = {name: array for name, array in feeds.items() if name != "labels"}
    converted = ampc.convert(source, data=inputs).model
    assert any(node.domain for node in converted.graph.node)
    trainers = [trained(compiled(model, rate=1e-3), feeds, 3) for model in (source, converted)]
    losses = [trainer.evaluate(feeds).loss for trainer in trainers]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    logits = run_rounded(exported(trainers[1], tmp_path), inputs)["logits"]
    assert cross_entropy(logits, feeds["labels"]) == pytest.approx(losses[1], rel=0.01)
