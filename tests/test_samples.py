"""The sample models, and the copies of them that are committed."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from models import samples


def run(model, feeds):
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(None, feeds), strict=True))


@pytest.mark.parametrize("name", samples.BUILDERS)
def test_a_sample_is_valid_and_takes_any_batch(name):
    model = samples.BUILDERS[name]()
    onnx.checker.check_model(model, full_check=True)
    assert len({node.name for node in model.graph.node} - {""}) == len(model.graph.node)
    for batch in (1, 5):
        outputs = run(model, samples.feeds(name, batch))
        assert all(np.isfinite(output).all() for output in outputs.values())


@pytest.mark.parametrize("name", samples.BUILDERS)
def test_the_committed_files_are_current(name):
    stale = "run `python -m models.samples`"
    assert onnx.load(samples.FOLDER / f"{name}.onnx") == samples.BUILDERS[name](), stale
    with np.load(samples.FOLDER / f"{name}.npz") as saved:
        np.testing.assert_equal(dict(saved), samples.labelled_feeds(name, batch=32), stale)


@pytest.mark.parametrize("parameter", ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"])
def test_the_digits_backward_pass_matches_finite_differences(parameter):
    model, feeds = samples.digits(), samples.feeds("digits")
    gradient = run(model, feeds)[f"{parameter}_grad"]
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == parameter)
    start, slope, losses = onnx.numpy_helper.to_array(stored), np.linalg.norm(gradient), []
    for step in (1e-3, -1e-3):
        stored.CopyFrom(onnx.numpy_helper.from_array(start + step * gradient / slope, parameter))
        losses.append(run(model, feeds)["loss"])
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope, rel=1e-2)
