"""Converting for WebGPU, judged on its own fp16 kernels."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ampc
from ampc.runtime import providers
from ampc.runtime.devices import resolve_device
from tests.conversion.judging import convert, decisions, normal, with_weights
from tests.helpers import parse


def for_webgpu(model, **options):
    return convert(model, target="webgpu", device="cpu", **options)


def errors(model, converted, feeds):
    """Measured, and emulated."""
    found = (
        ampc.check(model, converted, feeds, device=device, target="webgpu")
        for device in ("webgpu", "cpu")
    )
    return [comparison.error for comparison in found]


def chain(width, depth):
    body = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(depth))
    text = f"g (float[N, {width}] h0) => (float[N, {width}] h{depth}) {{ {body} }}"
    return with_weights(parse(text), **{f"w{n}": (width, width) for n in range(depth)})


@pytest.mark.webgpu
def test_products_whose_sums_break_the_tolerance_run_in_fp32_on_16_bit_weights(tmp_path):
    model, feeds = chain(512, 8), {"h0": normal(8, 512)}
    plain = errors(model, convert(model, data=feeds, tolerance=8e-3, device="cpu").model, feeds)
    assert min(plain) > 8e-3
    result = for_webgpu(model, data=feeds, tolerance=8e-3)
    causes = [why for _, why in decisions(result).values()]
    assert 0 < causes.count("summation") < 8
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    measured, emulated = errors(model, result.model, feeds)
    assert measured < 8e-3
    assert measured == pytest.approx(emulated, rel=0.2)
    result.save_plan(tmp_path / "plan.json")
    assert convert(model, plan=tmp_path / "plan.json").model.graph == result.model.graph
    assert for_webgpu(result.model, tolerance=8e-3).model.graph == result.model.graph


def test_weights_return_to_fp32_too_where_their_rounding_is_to_blame():
    result = for_webgpu(chain(64, 2), data={"h0": normal(8, 64)}, tolerance=1e-5)
    assert result.report.passed
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {
        onnx.TensorProto.FLOAT
    }


@pytest.mark.webgpu
def test_small_terms_that_follow_a_large_one_are_lost_in_the_emulator_too():
    text = "g (float[16, 1500] p, float[1500, 32] v) => (float[16, 32] y) { y = MatMul(p, v) }"
    weights = np.full((16, 1500), 1e-4, np.float32)
    weights[:, 0] = 0.85
    feeds = {"p": weights, "v": 1 + normal(1500, 32) / 4}
    measured, emulated = errors(parse(text), convert(parse(text), probe=False).model, feeds)
    assert measured > 0.1
    assert emulated == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    ("node", "left", "right", "is_kept"),
    [
        ("MatMul", "4, 64", "64, 4", False),
        ("MatMul", "4, N", "N, 4", True),
        ("MatMul", "4, 10000", "10000, 4", True),
        ("Gemm<transA = 1>", "N, 4", "N, 4", True),
        ("Gemm<transB = 1>", "N, 4", "N, 4", False),
        ('Einsum<equation = "ki,kj->ij">', "N, 4", "N, 4", True),
        ('Einsum<equation = "...k,jk">', "N, 4", "N, 4", False),
    ],
)
def test_a_product_over_a_long_or_varying_axis_stays_fp32(node, left, right, is_kept):
    text = f"g (float[{left}] a, float[{right}] b) => (float[?, ?] y) {{ y = {node}(a, b) }}"
    assert (decisions(for_webgpu(parse(text), probe=False))["y"][1] == "summation") == is_kept
    assert decisions(convert(parse(text), probe=False))["y"][0] == "float16"


@pytest.mark.webgpu
@pytest.mark.parametrize(("bias", "precision"), [(0, "float32"), (1, "float16")])
def test_a_norm_with_a_tiny_epsilon_is_lowered_only_if_no_row_can_be_flat(bias, precision):
    text = """g (float[N, 32] x) => (float[N, 32] y) { p = MatMul(x, w) s = Add(p, b)
        n = LayerNormalization<epsilon = 0.000000000001>(s, gain) y = MatMul(n, w) }"""
    model = with_weights(parse(text), w=(32, 32), b=normal(32) * bias, gain=np.ones(32))
    result = for_webgpu(model, data={"x": normal(4, 32)})
    assert decisions(result)["n"][0] == precision
    padded = {"x": normal(4, 32) * np.float32([[1], [1], [1], [0]])}
    assert max(errors(model, result.model, padded)) < 1e-2


QUIRKS = {
    "cubic": ('r = Resize<mode = "cubic">(h, "", scales)', {"scales": [1.0, 1, 2, 2]}),
    "threshold": ("r = ThresholdedRelu<alpha = 0.0>(x)", {}),
    "positions": ("r = ConvTranspose<strides = [1, 2]>(h, k)", {"k": normal(2, 2, 1, 4)}),
}


@pytest.mark.webgpu
@pytest.mark.parametrize("name", QUIRKS)
def test_a_kernel_that_is_broken_in_fp16_is_not_used(name):
    body, weights = QUIRKS[name]
    text = f"""g (float[1, 2, 2, 4096] x) => (float[1, 2, ?, ?] y)
        {{ h = Conv(x, w) {body} y = Conv(r, w) }}"""
    model, feeds = (
        with_weights(parse(text), w=normal(2, 2, 1, 1), **weights),
        {"x": normal(1, 2, 2, 4096)},
    )
    lowered = convert(model, op_lists=ampc.OpLists(low=[body.split("<")[0][4:]]), probe=False)
    assert errors(model, lowered.model, feeds)[0] > 0.1
    assert errors(model, for_webgpu(model, data=feeds).model, feeds)[0] < 1e-2


@pytest.mark.webgpu
def test_a_check_draws_the_same_dropout_mask_on_both_sides():
    text = """g (float[8, 16] x) => (float[8, 16] y) <float rate = {0.5}, bool on = {1}>
        { h = MatMul(x, w) y = Dropout(h, rate, on) }"""
    report = convert(with_weights(parse(text), w=(16, 16)), device="webgpu").report
    assert (report.target, report.passed, report.low_share) == ("webgpu", True, 1)


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "webgpu"), (False, "cpu")])
def test_auto_takes_a_real_adapter_and_never_a_software_one(monkeypatch, has_gpu, expected):
    monkeypatch.setattr(providers, "webgpu_has_gpu", lambda: has_gpu)
    monkeypatch.setattr(providers, "webgpu_obstacle", lambda: None)
    device = resolve_device("auto", "webgpu")
    assert (device.name, device.target.name) == (expected, "webgpu")
    assert ("software" in resolve_device("webgpu", "webgpu").method) != has_gpu


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(ampc.AmpcError, match="WebGPU has no bfloat16"):
        resolve_device("webgpu", "cuda", "bfloat16")
    monkeypatch.setattr(providers, "_webgpu_device", lambda: None)
    monkeypatch.setattr(providers, "webgpu_obstacle", providers.webgpu_obstacle.__wrapped__)
    with pytest.raises(ampc.AmpcError, match="install ampc with its `webgpu` extra"):
        resolve_device("webgpu", "webgpu")


def test_without_a_driver_the_error_names_the_adapter(tmp_path):

    if sys.platform != "linux":
        pytest.skip("only Vulkan's drivers can be hidden")
    hidden = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "none.json"))
    command = [sys.executable, "-m", "ampc", "doctor", "--kernels", "--device", "webgpu"]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no adapter was found" in done.stderr
