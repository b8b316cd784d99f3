"""Fused attention in a conversion: its kernels, its precision, its plan and what is said of it."""

import re

import numpy as np
import onnx
import pytest

import ampc
from tests.attention.spellings import (
    DECODER,
    GUARDED,
    MULTI_HEAD,
    PACKED,
    STANDARD,
    UNMASKED,
    feeds_for,
    model_of,
    ops_of,
)
from tests.attention.test_spellings import BANDS, MISSES, SPELLINGS
from tests.conversion.judging import (
    FUSING_ATTENTION,
    convert,
    decisions,
    judged_error,
    run_fp32,
    run_on_webgpu,
    run_rounded,
    worst_error,
)

FUSED_KERNELS = "flash_fwd|attention_kernel_batched|cudnnBackendExecute"
FORMS = {
    "no mask": {"masking": UNMASKED},
    "causal": {"masking": BANDS["ranges"][0]},
    **{name: SPELLINGS[name][0] for name in ("padding", "cross", "position bias", "decoder")},
}


def spelled(name):
    return model_of(**SPELLINGS[name][0])


def fused_ops(result):
    return {op: calls for op, calls in result.report.ops.items() if op.endswith("Attention")}


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 90])
def test_each_form_reaches_a_fused_kernel(sm, null_devices, tmp_path):
    device = null_devices(sm=sm)
    for name, parts in FORMS.items():
        source = model_of(**parts)
        feeds = feeds_for(source, length=16, past=8)
        feeds |= {key: feeds[key][:, :8] for key in feeds.keys() & {"memory", "seen"}}
        for options in ({}, {"dtype": "bfloat16"}, {"standard_ops": True}):
            convert(source, probe=False, **options).save(tmp_path / "low.onnx")
            plan = device.plan(tmp_path / "low.onnx", feeds)
            names = " ".join(plan["kernels"])
            assert re.search(FUSED_KERNELS, names) and "Softmax" not in names, (name, options)
            assert not plan["cpu_float_ops"]
            # With 16 queries and 18 keys, MultiHeadAttention would fail on an sm80.
            device.plan(tmp_path / "low.onnx", feeds_for(source, length=16, past=2))


@pytest.mark.parametrize(
    ("name", "dtype", "op"),
    [
        ("padding", "float16", PACKED),
        ("given mask", "float16", PACKED),
        ("growing bias", "float16", PACKED),
        ("one head", "float16", MULTI_HEAD),
        ("decoder", "float16", STANDARD),
        ("padding", "bfloat16", STANDARD),
    ],
)
def test_it_is_lowered_and_right_at_other_lengths(name, dtype, op):
    source = spelled(name)
    result = convert(source, dtype, data=feeds_for(source))
    assert fused_ops(result) == {op: {dtype: 1}}
    feeds = feeds_for(source, "holes", batch=2, length=33, past=1)
    expected = run_fp32(source, feeds)
    assert judged_error(result.model, feeds, expected) < (3e-3 if dtype == "float16" else 3e-2)
    if dtype == "float16":  # as the CPU provider runs it
        assert worst_error(run_fp32(result.model, feeds), expected) < 3e-3


@pytest.mark.webgpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "cross", "grouped", "decoder"])
def test_it_is_right_on_webgpu(name):
    source = model_of(**FORMS.get(name) or SPELLINGS[name][0])
    result = convert(source, target="webgpu", device="cpu", probe=False)
    fused = "com.microsoft.RotaryEmbedding" if name == "decoder" else MULTI_HEAD
    assert set(result.report.ops[fused]) == {"float16"}
    for feeds in (feeds_for(source, length=37), feeds_for(source, "holes", batch=1, length=1)):
        expected = run_fp32(source, feeds)
        error = worst_error(run_on_webgpu(result.model, feeds), expected)
        assert error < min(5e-3, 3 * worst_error(run_rounded(result.model, feeds), expected))
    outputs = run_on_webgpu(result.model, feeds_for(source, "row"))
    assert all(np.isfinite(array).all() for array in outputs.values())


def test_empty_rows_may_change_unless_the_check_sees_them():
    source = spelled("causal and padded")
    left = feeds_for(source, "left")
    expected = run_fp32(source, left)
    loose = convert(source, data=feeds_for(source))
    assert "nothing to attend to" in str(loose.report)
    outputs = run_rounded(loose.model, left)
    assert np.isfinite(outputs["y"]).all() and worst_error(outputs, expected) > 0.05
    np.testing.assert_allclose(outputs["y"][-1, -2:], expected["y"][-1, -2:], atol=2e-2)
    exact = convert(source, data=left)
    assert "undid the rewrite masked-attention" in exact.report.warnings[0].replace("'", "")
    assert "nothing to attend to" not in str(exact.report)
    assert fused_ops(exact) == {MULTI_HEAD: {"float16": 1}}
    assert judged_error(exact.model, left, expected) < 3e-3
    assert "nothing to attend to" not in str(convert(model_of(**FORMS["causal"])).report)


GUARDED_DECODER = {"masking": DECODER["masking"].replace("least", "inf"), "softmax": GUARDED}


@pytest.mark.parametrize("parts", [SPELLINGS["two masks"][0], DECODER, DECODER | GUARDED_DECODER])
def test_two_masks_and_a_cache_keep_their_empty_rows_unasked(parts):
    source = model_of(**parts)
    result, left = convert(source, probe=False), feeds_for(source, "left", past=0)
    assert fused_ops(result) and judged_error(result.model, left, run_fp32(source, left)) < 3e-3


def test_layers_share_one_mask_and_one_pair_of_tables():
    one = model_of(**DECODER)
    second = onnx.compose.add_prefix(one, "next/", rename_inputs=False, rename_initializers=False)
    for node in second.graph.node:  # each cuts its own copy of the mask, as exporters do
        node.input[:] = [{"next/term": "term"}.get(name, name) for name in node.input]
    one.graph.node.extend(second.graph.node)
    one.graph.output.extend(second.graph.output)
    model = convert(one, probe=False).model
    assert len({node.input[3] for node in model.graph.node if node.op_type == STANDARD}) == 1
    assert ops_of(model).count(STANDARD) == 2


def test_what_the_user_keeps_in_fp32_is_not_fused():
    source = spelled("padding")
    result = convert(source, probe=False, op_lists=ampc.OpLists(fp32=["Softmax"]))
    assert decisions(result)["p"] == ("float32", "user")
    assert decisions(result)["a"][0] == "float16"
    (why,) = result.report.unfused.values()
    assert "Softmax was moved to the fp32 list" in why
    weight = convert(source, probe=False, op_lists=ampc.OpLists(fp32_tensors=["wk"]))
    assert decisions(weight)["kp"] == ("float32", "user")


def test_scores_that_could_outrank_the_mask_are_not_fused():
    source = spelled("padding")
    feeds = feeds_for(source)
    result = convert(source, data=feeds | {"x": feeds["x"] * 60}, tolerance=10)
    assert not fused_ops(result)
    assert "reaches" in next(iter(result.report.unfused.values()))


def test_in_bf16_the_mask_outranks_larger_scores():
    source = spelled("padding")
    feeds = feeds_for(source)
    feeds["x"][-1, 2:] *= 3e4
    expected = run_fp32(source, feeds)["y"][-1, :2]
    result = convert(source, "bfloat16", probe=False)
    np.testing.assert_allclose(run_rounded(result.model, feeds)["y"][-1, :2], expected, atol=0.2)


@pytest.mark.parametrize(
    "options", [{}, {"standard_ops": True}, {"without_rewrites": FUSING_ATTENTION}]
)
def test_a_plan_gives_the_same_model(options, tmp_path):
    source = spelled("padding")
    result = convert(source, probe=False, **options)
    result.save_plan(tmp_path / "plan.json")
    assert convert(source, plan=tmp_path / "plan.json").model.graph == result.model.graph


def test_plain_onnx_gets_the_standard_op_only_at_its_opset():
    old = convert(model_of(), target="onnx", probe=False)
    assert "needs opset 23" in next(iter(old.report.unfused.values()))
    new = convert(model_of(opset=23), target="onnx", probe=False)
    assert fused_ops(new) == {STANDARD: {"float16": 1}}


def test_explain_says_why_a_softmax_was_not_fused(cli, tmp_path):
    source = model_of(**MISSES["'p' is an output"])
    onnx.save(source, tmp_path / "model.onnx")
    convert(source, probe=False).save(tmp_path / "low.onnx")
    for name, flags in (("model.onnx", ["--no-probe"]), ("low.onnx", ["--node", "*Softmax*"])):
        said = " ".join(cli("explain", tmp_path / name, *flags).stdout.split())
        assert "not fused into attention" in said and "'p' is an output of the graph" in said
