"""How a target and a device are chosen, wherever they can be named."""

import pytest

import ampc
from ampc.api.convert import conversion_pipeline
from ampc.api.pipelines import own_pipeline
from ampc.regress.suite import read_suite
from models import samples

CONV = samples.FOLDER / "conv.onnx"


@pytest.mark.parametrize(
    ("target", "device", "expected"),
    [(None, "auto", "cuda"), (None, "webgpu", "webgpu"), ("onnx", "webgpu", "onnx")],
)
def test_the_target_follows_the_device_unless_it_is_named(tmp_path, target, device, expected):
    suite = tmp_path / "suite.toml"
    suite.write_text('[[models]]\nmodel = "a.onnx"\n' + f'target = "{target}"' * bool(target))
    pipelines = [
        conversion_pipeline(target=target, device=device),
        ampc.decorate("sgd", target=target).pipeline(device=device),
        own_pipeline("calibrate,cast", device, target=target),
        read_suite(suite, device).entries[0].pipeline,
    ]
    assert [pipeline.settings.target for pipeline in pipelines] == [expected] * 4


def test_a_check_emulates_the_target_that_the_candidate_was_made_for():
    made = ampc.convert(CONV, target="webgpu", probe=False).model
    assert ampc.check(CONV, made, device="cpu").to_dict()["target"] == "webgpu"
    assert ampc.check(CONV, made, device="cpu", target="cuda").check.target == "cuda"
    assert ampc.check(CONV, CONV, device="cpu").check.target == "cuda"


def test_a_type_that_the_target_lacks_is_refused():
    made = ampc.convert(CONV, dtype="bf16", probe=False).model
    for attempt in (
        lambda: ampc.convert(CONV, dtype="bf16", target="webgpu"),
        lambda: ampc.decorate("sgd", dtype="bf16", target="webgpu"),
        lambda: ampc.decorate("sgd", dtype="bf16").minimize(CONV, device="webgpu"),
        lambda: ampc.run_passes(CONV, "cast", dtype="bf16", target="webgpu"),
        lambda: ampc.check(CONV, made, target="webgpu"),
    ):
        with pytest.raises(ampc.AmpcError, match="the target webgpu has no bfloat16; use float16"):
            attempt()
