"""PyTorch's exports train as their modules do, and ampc says what it had to guess."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from safetensors.numpy import load_file

import ampc
from tests.helpers import DATA, ROOT, parse, relative_error
from tests.training.compiling import compile_step, with_weights

CASES = DATA / "training_cases"
RELEASED = ROOT / "tests" / "fixtures" / "uncorrected"
WARNED = {"repeated_tokens_dynamo": "holds only parts of, or values computed from, 'places'"}
"""Any other warning of a case fails it."""


def case_of(name):
    return json.loads((CASES / name / "case.json").read_text())


def data_of(name):
    return dict(np.load(CASES / name / "data.npz"))


def step_of(name, optimizer=None, **options):
    amp = ampc.decorate(optimizer or ampc.optim.SGD(case_of(name)["learning_rate"]), level="O0")
    return amp.minimize(CASES / name / "model.onnx", **case_of(name)["minimize"] | options)


def paths_of(step):
    return {step.manifest.paths.get(name, (name,))[0] for name in step.manifest.parameters}


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function(*arguments, **options)
    return result, "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/case.json")))
def test_the_loss_follows_pytorchs(name):
    case, data = case_of(name), data_of(name)
    step, said = warnings_of(step_of, name)
    assert WARNED[name] in said if name in WARNED else not said
    count, expected = case["micro_batches"], np.array(case["losses"])
    parts = [{k: np.array_split(v, count)[i] for k, v in data.items()} for i in range(count)]
    trainer = ampc.Trainer(step, "cpu")
    losses = [trainer.step(parts if count > 1 else data).loss for _ in expected]
    assert np.abs(losses - expected).max() < 1e-4 * np.ptp(expected)
    if "elements" in case:
        assert sum(p.size for p in step.manifest.parameters.values()) == case["elements"]


@pytest.mark.parametrize(
    ("name", "stored"),
    [("freeze_by_module_dynamo", "val_0"), ("freeze_by_module_legacy", "onnx::MatMul_16")],
)
def test_a_renamed_weight_answers_to_its_path_and_to_its_name(name, stored):
    for glob in ("encoder.0.w*", stored):
        assert list(step_of(name, train=[glob], freeze=[]).manifest.parameters) == [stored]
    optimizer = ampc.optim.SGD(0.1, parameters=[{"params": ["encoder.*"], "learning_rate": 0}])
    trainer = ampc.Trainer(step_of(name, optimizer, freeze=[]), "cpu")
    start = trainer.parameters()
    trainer.step(data_of(name))
    moved = {key for key, array in trainer.parameters().items() if (array != start[key]).any()}
    assert moved == {"head.weight", "head.bias"}

    in_pytorch = np.random.default_rng(0).random(start[stored].shape[::-1], np.float32)
    step = step_of(name, freeze=[], weights={"encoder.0.weight": in_pytorch})
    np.testing.assert_array_equal(ampc.Trainer(step, "cpu").parameters()[stored], in_pytorch.T)


def test_a_tied_weight_answers_to_each_of_its_paths():
    for module in ("shared", "embed", "head"):
        step = step_of("shared_table_dynamo", freeze=[f"{module}.*"])
        assert paths_of(step) == {"mix.weight", "mix.bias"}
    assert "lists 'pooler.0.weight', 'pooler.0.bias', but does not use them" in str(step.report)


@pytest.mark.parametrize("name", ["merged_modules_dynamo", "cross_attention_dynamo"])
def test_what_was_separated_is_exported_apart(name, tmp_path):
    step_of(name).save(tmp_path / "step.onnx")
    trainer, data = ampc.Trainer(tmp_path / "step.onnx", "cpu"), data_of(name)
    for _ in range(3):
        trainer.step(data)
    trainer.export(path := tmp_path / "trained.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {value.name: data[value.name] for value in session.get_inputs()})
    picked = np.take_along_axis(logits, data["labels"][..., None], -1)[..., 0]
    loss = np.mean(np.log(np.exp(logits).sum(-1)) - picked)
    assert loss == pytest.approx(trainer.evaluate(data).loss, rel=1e-5)
    again = compile_step(path, loss=case_of(name)["minimize"]["loss"], level="O0")
    assert relative_error(ampc.Trainer(again, "cpu").parameters(), trainer.parameters()) == 0


def test_the_summary_shows_paths_and_constants(cli, tmp_path):
    model = CASES / "group_norm_dynamo" / "model.onnx"
    command = ["compile", model, "-o", tmp_path / "s.onnx", "--loss=cross_entropy:y", "--level=O0"]
    text = cli(*command).stdout
    assert "  1.weight (val_22)" in text
    assert "constant  'val_9', 'val_12': exported as a constant" in text
    summary = cli(*command, "--json").json
    assert list(summary["modules"]) == ["0", "1", "5"]
    assert summary["paths"]["val_22"] == ["1.weight"]


def test_a_glob_that_catches_only_a_bias_is_warned_of():
    text = "g (float[n,4] x) => (float[n,4] y) { h = MatMul(x, w) a = Add(h, b) y = MatMul(a, v) }"
    model = with_weights(parse(text), w=(4, 4), b=(4,), v=(4, 4))
    model.graph.initializer[1].name = model.graph.node[1].input[1] = "fc.bias"
    _, said = warnings_of(compile_step, model, loss="mse:y", freeze=["fc.*"])
    assert "matches the biases 'fc.bias' but not their layers' weights, 'w'" in said
    for globs in (["fc.*", "w"], ["*.bias"]):
        assert not warnings_of(compile_step, model, loss="mse:y", freeze=globs)[1]


def test_frozen_batch_norm_is_warned_of_only_behind_trained_weights():
    model = onnx.load(CASES / "batch_norm_opset13_legacy" / "model.onnx")
    (norm,) = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    del norm.output[1:]
    _, said = warnings_of(compile_step, model, loss="cross_entropy:y")
    assert "BatchNormalization is frozen in '1'" in said
    assert "TrainingMode.TRAINING" in said
    assert not warnings_of(compile_step, model, loss="cross_entropy:y", train=["4.*"])[1]


def legacy_export(body, **weights):
    """Each node is in the module ``net``. ``folded`` is named as that exporter would name it."""
    model = parse(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ h = MatMul(x, weight) {body} }}")
    model = with_weights(model, weight=(4, 4), **weights)
    model.producer_name, names = "pytorch", {"folded": "onnx::Add_7"}
    for node in model.graph.node:
        node.name = f"/net/{node.op_type}"
        node.input[:] = [names.get(name, name) for name in node.input]
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    return model


@pytest.mark.parametrize(
    ("name", "shape", "advice"),
    [
        ("offset", (4,), "does not tell parameters from buffers.*'offset'.*dynamo=True"),
        ("logits_bias", (1, 4), "does not tell parameters from buffers"),
        ("folded", (1, 4), "computed 'onnx::Add_7' from.*do_constant_folding=False"),
    ],
)
def test_a_guess_names_the_setting_that_settles_it(name, shape, advice):
    model = legacy_export(f"y = Add(h, {name})", **{name: np.zeros(shape)})
    with pytest.warns(ampc.AmpcWarning, match=advice):
        assert len(compile_step(model, loss="mse:y", level="O0").manifest.parameters) == 2


def test_a_parameter_of_sines_and_cosines_is_trained_with_a_warning():
    model = onnx.load(CASES / "shared_table_dynamo" / "model.onnx")
    table = next(tensor for tensor in model.graph.initializer if tensor.dims == [12, 6])
    angles = np.arange(12)[:, None] / 100 ** (np.arange(3) / 3)
    waves = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
    table.CopyFrom(numpy_helper.from_array(waves, table.name))
    with pytest.warns(ampc.AmpcWarning, match="no export records requires_grad"):
        assert table.name in compile_step(model, loss="cross_entropy:y").manifest.parameters


def resumed(name, **options):
    """From a checkpoint that ampc 0.1.0 wrote after two steps, with the held loss in its notes."""
    step, _ = warnings_of(step_of, name, ampc.optim.Momentum(0.05), **options)
    trainer = ampc.Trainer(step, "cpu")
    notes, said = warnings_of(trainer.load, RELEASED / f"{name}.safetensors")
    assert trainer.steps == 2
    return trainer, said, trainer.evaluate(data_of(name)).loss == pytest.approx(notes["loss"])


def test_merged_parameters_go_on_from_a_released_checkpoint(tmp_path):
    trainer, said, has_its_loss = resumed("merged_norms_dynamo")
    assert has_its_loss
    assert "'4.weight', '7.weight', '4.bias', '7.bias' go on from the tensors" in said
    trainer.save(path := tmp_path / "again.safetensors")
    old, new = load_file(RELEASED / "merged_norms_dynamo.safetensors"), load_file(path)
    np.testing.assert_array_equal(new["ampc/velocity/7.weight"], old["ampc/velocity/1.weight"])
    assert not warnings_of(trainer.load, path)[1]


def test_a_parameter_that_a_released_checkpoint_lacks_starts_afresh():
    _, said, has_its_loss = resumed("scalar_parameter_dynamo")
    assert has_its_loss
    assert "'logit_scale' are trained now" in said


def test_what_a_released_checkpoint_should_not_have_trained_can_be_kept():
    name = "freeze_by_module_legacy"
    _, said, has_its_loss = resumed(name)
    assert not has_its_loss
    assert "'onnx::MatMul_16', 'onnx::MatMul_17' are no longer trained" in said
    assert resumed(name, weights=RELEASED / f"{name}.safetensors")[2]


def test_other_checkpoints_are_still_refused(tmp_path):
    name, momentum = "freeze_by_module_legacy", ampc.optim.Momentum(0.05)
    with pytest.raises(ampc.AmpcError, match="another optimizer"):
        ampc.Trainer(step_of(name), "cpu").load(RELEASED / f"{name}.safetensors")
    trainer = ampc.Trainer(step_of(name, momentum), "cpu")
    ampc.Trainer(step_of(name, momentum, freeze=[]), "cpu").save(tmp_path / "whole.safetensors")
    for path in (RELEASED / "merged_norms_dynamo.safetensors", tmp_path / "whole.safetensors"):
        with pytest.raises(ampc.AmpcError, match=r"another model|shape"):
            trainer.load(path)
