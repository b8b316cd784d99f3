"""The step as a file, and its two halves."""

import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors
from safetensors.numpy import load_file

import ampc
from ampc import optim
from ampc.graph.io.load import load_model
from ampc.graph.io.save import save_model
from ampc.graph.normalize import normalize
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from ampc.step.step import Step
from models import samples
from tests.helpers import parse, relative_error
from tests.training.compiling import Reference, Run, compile_step, with_weights


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "step.onnx"
    compile_step(samples.digits(), optim.AdamW(optim.Cosine(0.1, 50)), level="O2").save(path)
    return path


def test_the_format(saved):
    model = onnx.load(saved)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not {"If", "Loop", "Scan"} & {node.op_type for node in model.graph.node}
    manifest = json.loads({p.key: p.value for p in model.metadata_props}["ampc.step"])
    state = load_file(saved.with_suffix(".safetensors"))
    with safetensors.safe_open(saved.with_suffix(".safetensors"), "numpy") as file:
        assert file.metadata()["fingerprint"] == manifest["fingerprint"]
        assert json.loads(file.metadata()["ampc.step"]) == manifest
    assert manifest["format"] == 1
    assert set(state) == set(manifest["state"])
    assert {v.name for v in model.graph.input} == {"x", "labels", *state}
    assert not {tensor.name for tensor in model.graph.initializer} & set(state)
    results = {manifest["loss"], manifest["found_inf"], "logits", *manifest["state"].values()}
    assert {v.name for v in model.graph.output} == {*results, manifest["grad_norm"]}
    assert state[manifest["loss_scale"]] == 2**16
    for tensor in samples.digits().graph.initializer:
        if place := manifest["parameters"].get(tensor.name):
            flat = state[place["state"]][place["offset"] :][: np.prod(place["shape"])]
            assert flat.tobytes() == tensor.raw_data


def test_loading_and_saving_again_gives_the_same_step(saved, tmp_path):
    step = Step.load(saved)
    assert step.schedule == optim.Cosine(0.1, 50)
    step.save(tmp_path / "again.onnx")
    assert Step.load(tmp_path / "again.onnx").manifest == step.manifest
    state_file = saved.with_suffix(".safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == state_file.read_bytes()


def test_saving_warns_that_a_callable_rate_is_left_behind(tmp_path):
    step = compile_step(samples.digits(), optim.SGD(lambda steps: 1 / (steps + 2)), level="O0")
    assert step.state[step.manifest.learning_rate].numpy() == 0.5
    with pytest.warns(ampc.AmpcWarning, match="not saved"):
        step.save(tmp_path / "step.onnx")


def test_a_stale_state_file_is_refused(saved, tmp_path):
    optimizer = optim.AdamW(optim.Cosine(0.1, 50))
    compile_step(samples.digits(seed=1), optimizer, level="O2").save(tmp_path / "step.onnx")
    other = Step.load(tmp_path / "step.onnx")
    assert other.manifest.model_id == Step.load(saved).manifest.model_id
    shutil.copy(saved.with_suffix(".safetensors"), tmp_path)
    with pytest.raises(ampc.AmpcError, match="fingerprints differ"):
        Step.load(tmp_path / "step.onnx")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format=2), "format 2, newer"),
        (lambda m: m.pop("state"), "lacks the key 'state'"),
        (lambda m: m.update(loss="cost"), "has no output 'cost'"),
        (lambda m: m.update(parameters=[]), "must be a table"),
        (lambda m: m["parameters"]["fc2.bias"].update(offset=10**6), "lies outside"),
        (lambda m: m["parameters"]["fc2.bias"].update(shape="10"), "'shape' cannot be '10'"),
        (lambda m: m["parameters"]["fc2.bias"].update(offset=True), "'offset' cannot be True"),
        (lambda m: m["parameters"]["fc2.bias"].pop("shape"), "'fc2.bias' lacks the key 'shape'"),
        (lambda m: m.update(exchange=3), "'exchange' must be a table"),
        (lambda m: m.update(target="tpu"), "the target 'tpu', which this ampc does not know"),
        (lambda m: m.pop("target"), None),
        (lambda m: m.update(a_later_key=1), None),
    ],
)
def test_an_edited_manifest(saved, tmp_path, edit, message):
    model = onnx.load(saved)
    entry = next(entry for entry in model.metadata_props if entry.key == "ampc.step")
    manifest = json.loads(entry.value)
    edit(manifest)
    entry.value = json.dumps(manifest)
    onnx.save(model, tmp_path / "step.onnx")
    shutil.copy(saved.with_suffix(".safetensors"), tmp_path)
    if message is None:
        assert Step.load(tmp_path / "step.onnx").manifest == Step.load(saved).manifest
        return
    with pytest.raises(ampc.AmpcError, match=message):
        Step.load(tmp_path / "step.onnx")


@pytest.mark.parametrize("target", ["cuda", "webgpu", "onnx"])
def test_a_step_records_its_target(tmp_path, target):
    compile_step(samples.digits(), target=target).save(tmp_path / "step.onnx")
    assert Step.load(tmp_path / "step.onnx").manifest.target == target
    model = onnx.load(tmp_path / "step.onnx")
    entry = next(entry for entry in model.metadata_props if entry.key == "ampc.step")
    entry.value = entry.value.replace(f'"target":"{target}",', "")  # as older steps are
    onnx.save(model, tmp_path / "step.onnx")
    assert ampc.Trainer(tmp_path / "step.onnx", "cpu")._device.target.name == target


def test_the_model_id_follows_the_model_and_not_the_settings():
    def identity(name="mlp", optimizer=None, **options):
        model = samples.BUILDERS[name]()
        return compile_step(model, optimizer, loss="mse:logits", **options).manifest.model_id

    unpacked = optim.Adam(use_multi_tensor=False)
    assert identity() == identity(optimizer=unpacked, level="O2", dtype="bfloat16")
    assert len({identity(), identity("conv"), identity(freeze=["fc1.bias"])}) == 3


def test_frozen_weights_are_restored_exactly(tmp_path):
    model = samples.embedding()
    onnx.save(model, tmp_path / "model.onnx")
    options = {"loss": "mse:y", "level": "O2", "freeze": ["embed.*"]}
    compile_step(tmp_path / "model.onnx", **options).save(tmp_path / "step.onnx")
    step = Step.load(tmp_path / "step.onnx")
    assert step.manifest.source == "model.onnx"
    assert step.inexact_weights() == ["embed.weight"]
    step.restore(samples.embedding(seed=1))
    assert step.inexact_weights() == ["embed.weight"]
    step.restore(model)
    weights = step.forward_model().graph.initializers
    for tensor in model.graph.initializer:
        expected = onnx.numpy_helper.to_array(tensor)
        np.testing.assert_array_equal(weights[tensor.name].const_value.numpy(), expected)


def test_the_halves_together_are_the_step():
    reference = Reference("ort_training", "conv")
    model = reference.folder / "forward.onnx"
    step = compile_step(model, optim.Momentum(0.1), loss="cross_entropy:logits", level="O2")
    whole = Run(step)
    first = Runner(step.gradient_graph(), emulating()).run(whole.state | reference.feeds)
    second = Runner(step.update_graph(), emulating()).run(whole.state | first)
    whole.step(reference.feeds)
    assert len(step.manifest.exchange.statistics) == 2
    for now, then in step.manifest.state.items():
        np.testing.assert_array_equal(second[then], whole.state[now])


def test_backward_then_apply_gradients_is_minimize(tmp_path):
    reference = Reference("ort_training", "mlp")
    model, amp = reference.folder / "forward.onnx", ampc.decorate(optim.SGD(0.1), level="O2")
    gradients = amp.backward(model, "cross_entropy:logits", probe=False)
    gradients.save(tmp_path / "gradients.onnx")
    onnx.checker.check_model(tmp_path / "gradients.onnx", full_check=True)
    loaded = load_model(tmp_path / "gradients.onnx")
    normalize(loaded)
    outputs = Runner(loaded, emulating()).run(reference.feeds)
    found = {name: outputs[output] for name, output in gradients.outputs.items()}
    assert relative_error(found, reference.gradients) < 1e-2
    expected = amp.minimize(model, "cross_entropy:logits", probe=False).manifest.fingerprint
    assert [amp.apply_gradients(gradients).manifest.fingerprint for _ in "12"] == [expected] * 2
    with pytest.raises(ampc.AmpcError, match="another level"):
        ampc.decorate(optim.SGD(), level="O0").apply_gradients(gradients)


def test_compiling_leaves_the_model_alone():
    model = samples.loop()
    before = model.SerializeToString()
    compile_step(model, loss="mse:y")
    assert model.SerializeToString() == before


def layers(count):
    """Half its tensors are read in 16 bits and half in fp32, which costs the most launches."""
    body = " ".join(
        f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = LayerNormalization(p{i}, g{i})" for i in range(count)
    )
    model = parse(f"g (float[4, 8] h0) => (float[4, 8] h{count}) {{ {body} }}")
    shapes = {f"w{i}": (8, 8) for i in range(count)} | {f"g{i}": (8,) for i in range(count)}
    return with_weights(model, **shapes)


def test_the_update_takes_at_most_60_launches_however_many_tensors(null_device, tmp_path):
    optimizer = optim.AdamW(grad_clip=optim.ClipGradByGlobalNorm(1.0))
    launches = []
    for tensors in (10, 200):
        model, loss = layers(tensors // 2), f"mse:h{tensors // 2}"
        step = compile_step(model, optimizer, loss=loss, placement="follow")
        assert len(step.manifest.parameters) == tensors
        (bucket,) = step.manifest.exchange.gradients
        update = step.update_graph()
        save_model(update, tmp_path / "update.onnx")
        feeds = {name: tensor.numpy() for name, tensor in step.state.items()}
        feeds[bucket] = np.zeros(tensors // 2 * 72, np.float32)
        plan = null_device.plan(tmp_path / "update.onnx", feeds)
        assert plan["cpu_float_ops"] == {}
        assert plan["copies_to_host"] == 0
        launches.append(plan["launches"])
    assert launches[0] <= launches[1] <= min(launches[0] + 1, 60)  # a long sum clears a counter
