"""Adapters: what they compute, how they are merged, and their files."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import ampc
from tests.conversion.judging import run_fp32
from tests.finetuning.bases import (
    batch,
    classifier,
    compiled,
    cross_entropy,
    exported,
    logits_of,
    normal,
    trained,
    weights_of,
    with_arrays,
)
from tests.helpers import parse, relative_error

LORA = ampc.LoRA(rank=2, alpha=6, targets=["body.*"])
SPELLINGS = {
    "y = MatMul(x, w)": ((2, 3, 4), (4, 5), False),
    "t = Transpose(w) y = MatMul(x, t)": ((4,), (5, 4), True),
    "y = Gemm<transA=1, transB=1, alpha=0.5>(x, w)": ((4, 3), (5, 4), True),
    "y = MatMul(w, x)": ((2, 4, 3), (5, 4), True),
    "y = Gemm<transA=1, transB=1>(w, x)": ((3, 4), (4, 5), False),
}


@pytest.fixture(scope="module")
def trainer():
    return trained(compiled(classifier(), lora=LORA), batch())


@pytest.fixture
def adapter(trainer, tmp_path):
    trainer.save_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("body", SPELLINGS)
def test_an_adapter_is_a_low_rank_change_of_the_weight(body, tmp_path):
    shape, stored, is_by_output = SPELLINGS[body]
    text, x, w = (
        f"g (float{list(shape)} x) => (float[] y) {{ {body} }}",
        normal(*shape),
        normal(*stored),
    )
    down, up = normal(2, 4, seed=1), normal(5, 2, seed=2)
    factor = 3 / (0.5 if "alpha" in body else 1)
    changed = with_arrays(
        parse(text), {"w": w + factor * (up @ down if is_by_output else down.T @ up.T)}
    )
    y = run_fp32(changed, {"x": x})["y"]
    feeds = {"x": x, "labels": np.zeros_like(y)}
    full = ampc.Trainer(compiled(changed, "mse:y"), "cpu").gradients(feeds)["w"] * factor
    full = full if is_by_output else full.T

    starts = {"w.lora_A.weight": down, "w.lora_B.weight": up}
    step = compiled(
        with_arrays(parse(text), {"w": w}), "mse:y", lora=ampc.LoRA(2, 6), weights=starts
    )
    trainer = ampc.Trainer(step, "cpu")
    expected = {"w.lora_A.weight": up.T @ full, "w.lora_B.weight": full @ down.T}
    assert relative_error(trainer.gradients(feeds), expected) < 1e-5
    trainer.export(tmp_path / "merged.onnx")
    assert (
        relative_error(weights_of(onnx.load(tmp_path / "merged.onnx")), weights_of(changed)) < 1e-6
    )


def test_the_export_is_the_model_that_was_given_with_other_numbers(trainer, tmp_path):
    result, base, feeds = exported(trainer, tmp_path), classifier(), batch()
    described = [[(n.op_type, n.input, n.output) for n in m.graph.node] for m in (result, base)]
    assert described[0] == described[1]
    np.testing.assert_array_equal(
        weights_of(result)["head.weight"], weights_of(base)["head.weight"]
    )
    loss = cross_entropy(logits_of(result, feeds), feeds["labels"])
    assert loss == pytest.approx(trainer.evaluate(feeds).loss, rel=1e-4)


def test_merging_leaves_a_tied_weight_as_it_is_for_its_other_readers(tmp_path):
    model = parse("""g (int64[n] ids) => (float[n, 9] logits) {
        h = Gather(table, ids) t = Transpose(table) logits = MatMul(h, t) }""")
    feeds = {"ids": np.arange(9), "labels": np.arange(9)[::-1]}
    step = compiled(with_arrays(model, {"table": normal(9, 4)}), lora=ampc.LoRA(rank=2))
    trainer = trained(step, feeds)
    result = exported(trainer, tmp_path)
    np.testing.assert_array_equal(weights_of(result)["table"], normal(9, 4))
    loss = cross_entropy(logits_of(result, feeds), feeds["labels"])
    assert loss == pytest.approx(trainer.evaluate(feeds).loss, rel=1e-4)


def test_targets_are_paths_or_their_ends_and_train_adds_to_them():
    step = compiled(classifier(), lora=["down"], train=["head.bias"])
    names = {"body.down.lora_A.weight", "body.down.lora_B.weight", "head.bias"}
    assert set(step.manifest.parameters) == names
    assert list(compiled(classifier(), lora=ampc.LoRA()).manifest.lora.modules) == [
        "body.up",
        "body.down",
    ]


def test_dropout_applies_to_the_adapters_in_training_only(adapter):
    lora = ampc.LoRA(rank=2, alpha=6, dropout=0.5)
    trainer = ampc.Trainer(compiled(classifier(), lora=lora, weights=adapter, rate=0.0), "cpu")
    assert len({trainer.step(batch()).loss for _ in range(3)}) == 3
    assert len({trainer.evaluate(batch()).loss for _ in range(2)}) == 1


def test_a_checkpoint_holds_only_the_adapters(trainer, tmp_path):
    trainer.save(tmp_path / "run.safetensors")
    assert all(".lora_" in name for name in load_file(tmp_path / "run.safetensors"))
    other = ampc.Trainer(compiled(classifier(), lora=ampc.LoRA(2, 12, ["body.*"])), "cpu")
    with pytest.raises(ampc.AmpcError, match="another model"):
        other.load(tmp_path / "run.safetensors")


def test_a_saved_adapter_has_the_layout_of_peft_and_is_read_back(trainer, adapter):
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 2, 6)
    assert config["target_modules"] == ["body.up", "body.down"]
    shapes = {k: a.shape for k, a in load_file(adapter / "adapter_model.safetensors").items()}
    assert shapes["base_model.model.body.up.lora_A.weight"] == (2, 32)
    assert shapes["base_model.model.body.up.lora_B.weight"] == (48, 2)
    again = ampc.Trainer(compiled(classifier(), weights=adapter), "cpu")
    assert again.evaluate(batch()).loss == trainer.evaluate(batch()).loss


def test_an_adapter_carries_a_new_head_and_fits_under_a_wrapper(tmp_path):
    options = {"new_head": {"logits": 3}, "train": ["body.up.weight"]}
    trainer = trained(compiled(classifier(), lora=LORA, **options), batch(3))
    trainer.save_adapter(tmp_path, root="body")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["modules_to_save"] == ["head"]
    assert "base_model.model.up.base_layer.weight" in load_file(
        tmp_path / "adapter_model.safetensors"
    )
    again = ampc.Trainer(compiled(classifier(), weights=tmp_path, **options), "cpu")
    assert again.evaluate(batch(3)).loss == trainer.evaluate(batch(3)).loss


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": ["*q_proj*"]}, r"LoRA target pattern '\*q_proj\*' matches no MatMul"),
        ({"lora": {"rank": 0}}, "rank must be a whole number of at least 1, not 0"),
        ({"lora": {"rank": 33}}, "rank must be at most 32, not 33"),
        ({"lora": {"dropout": 1}}, "dropout must be from 0 to below 1"),
        ({"lora": {"r": 4}}, "unknown key 'r'"),
        ({"weights": {"up.lora_A.weight": normal(2, 32)}}, "only one of lora_A and lora_B"),
    ],
)
def test_settings_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ampc.AmpcError, match=message):
        compiled(classifier(), **options)


def test_an_adapter_that_does_not_fit_is_refused(adapter, tmp_path):
    def refused(message, **options):
        with pytest.raises(ampc.AmpcError, match=message):
            compiled(classifier(), **{"weights": adapter} | options)

    refused("has rank 2 for 'body.*', not 4", lora=ampc.LoRA(rank=4))
    refused("adapts 'body.down', which the targets leave out", lora=ampc.LoRA(2, 6, ["up"]))
    file, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    saved = load_file(file)
    refused("but not its alpha", weights=saved)
    save_file({key.replace("body.up", "body.gate"): a for key, a in saved.items()}, file)
    refused("is for another model: it adapts 'body.gate'")
    save_file({key: np.tile(a, (1, 2)) if "lora_A" in key else a for key, a in saved.items()}, file)
    refused("is for another model: its matrices for")
    config.write_text('{"use_dora": true}')
    refused("sets 'use_dora'; only plain LoRA")
    config.write_text('{"init_lora_weights": "pissa_niter_4"}')
    refused("started by 'pissa_niter_4', which changes the base")
    with pytest.raises(ampc.AmpcError, match="no adapter to save"):
        ampc.Trainer(compiled(classifier()), "cpu").save_adapter(tmp_path / "none")
