"""The emulator, and the facts about ONNX Runtime that make it necessary."""

import ml_dtypes
import numpy as np
import pytest

from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating, resolve_device
from ampc.runtime.runner import Runner
from tests.conversion.judging import convert, load_error, run_fp32, run_rounded, with_weights
from tests.helpers import parse


def in_low(body, to=10, shape="N", constants="", opset=22):
    head = f"g (float[{shape}] x) => (float[M] y) {constants}"
    return parse(f"{head} {{ h = Cast<to = {to}>(x) {body} y = Cast<to = 1>(r) }}", opset)


def fed(*numbers):
    return {"x": np.array(numbers, np.float32)}


def test_the_cpu_provider_hides_an_overflow_that_emulation_shows():
    model = in_low("s = Mul(h, h) r = Div(s, h)")
    assert run_fp32(model, fed(1000))["y"] == 1000
    assert run_rounded(model, fed(1000))["y"] == np.inf


@pytest.mark.parametrize(("to", "kind"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_rounding_matches_numpy_bit_for_bit(to, kind):
    x = np.random.default_rng(0).normal(size=4000) * np.logspace(-9, 5, 4000)
    x = np.append(x, [2049, 2051, 257, 259, 65519, 65520]).astype(np.float32)
    with np.errstate(over="ignore"):
        low = x.astype(kind).astype(np.float32)
        expected = (low * low).astype(kind).astype(np.float32)
    np.testing.assert_array_equal(run_rounded(in_low("r = Mul(h, h)", to), {"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("dtype", "kind"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_weights_round_to_nearest_even(dtype, kind):
    step = float(ml_dtypes.finfo(kind).eps)
    weights = np.array([[1 + step / 2, 1 + 3 * step / 2, 1 + 0.51 * step, -1 - step / 2]])
    model = with_weights(
        parse("g (float[1, 1] x) => (float[1, 4] y) { y = MatMul(x, w) }"), w=weights
    )
    output = run_rounded(convert(model, dtype).model, {"x": np.ones((1, 1), np.float32)})["y"]
    assert output.tolist() == [[1, 1 + 2 * step, 1 + step, -1]]


SCATTER = """zeros = ConstantOfShape<value = float16[1] {0}>(one) n = Shape(h)
    flat = ConstantOfShape<value = int64[1] {0}>(n) where = Unsqueeze(flat, one)
    r = ScatterND<reduction = "add">(zeros, where, h)"""
KERNELS = [
    ("r = ReduceSum(h)", [2048, 1, 1], 2050),
    ("r = ReduceMean(h)", [40000, 40000], np.inf),
    ("r = ReduceMean(h)", [1, 2, 6], 3),
    ("r = ReduceSumSquare(h)", [1e-4] * 64, 0),
    (SCATTER, [2048, 1, 1], 2048),
]


@pytest.mark.parametrize(("body", "x", "expected"), KERNELS)
def test_kernels_that_work_in_16_bits_are_emulated_so(body, x, expected):
    model = in_low(body, constants="<int64[1] one = {1}>")
    assert run_rounded(model, fed(*x))["y"].tolist() == [expected]


def test_values_are_rounded_inside_loops_and_on_entry():
    text = """g (float16[1] x) => (float16[1] y) <int64 n = {4}, float16[1] one = {15360}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float16[1] v) => (bool on, float16[1] w)
        { on = Identity(go) w = Add(v, one) }> }"""
    assert run_rounded(parse(text), fed(2049))["y"] == 2048


@pytest.mark.parametrize("depth", [1, 2])
def test_a_scatter_add_loses_no_update_to_a_repeated_row(depth):
    indices = np.random.default_rng(0).integers(-2, 2, (50_000, 2, depth))
    updates, expected = np.ones((50_000, 2, *(3, 8)[depth - 1 :]), np.float32), np.zeros((2, 3, 8))
    np.add.at(expected, tuple(indices.transpose(2, 0, 1)), updates)
    sizes = ", ".join(map(str, updates.shape))
    text = f"""g (float[2, 3, 8] x, int64[50000, 2, {depth}] i, float[{sizes}] u)
        => (float[2, 3, 8] y) {{ y = ScatterND<reduction = "add">(x, i, u) }}"""
    feeds = {"x": np.zeros((2, 3, 8), np.float32), "i": indices, "u": updates}
    np.testing.assert_array_equal(run_rounded(parse(text), feeds)["y"], expected)


def test_reduce_max_drops_nan_and_reduce_sum_keeps_it():
    text = "g (float[3] x) => (float[1] a, float[1] b) { a = ReduceMax(x) b = ReduceSum(x) }"
    outputs = run_fp32(parse(text), fed(1, np.nan, 2))
    assert outputs["a"] == 2
    assert np.isnan(outputs["b"])


def test_random_ops_have_no_cpu_kernel_from_opset_22_yet_are_emulated():
    model = parse("g (float[64] x) => (float[64] y) { y = RandomUniformLike(x) }", 22)
    assert "NOT_IMPLEMENTED" in load_error(model, "CPUExecutionProvider")
    assert 0.3 < run_rounded(model, fed(*[0] * 64))["y"].mean() < 0.7


@pytest.mark.parametrize(
    "name",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("webgpu", marks=pytest.mark.webgpu)],
)
@pytest.mark.parametrize(
    "body", ["s = Mul(h, h) r = Div(s, h)", "r = Softmax(h)", "r = ReduceMean(h)"]
)
def test_emulation_agrees_with_real_kernels(body, name):
    model, feeds = load_normalized(in_low(body, opset=21)), fed(0.1, -3, 7.3, 300)
    real, emulated = (
        Runner(model, device).run(feeds) for device in (resolve_device(name, name), emulating(name))
    )
    np.testing.assert_allclose(real["y"], emulated["y"], rtol=2e-3, atol=1e-7)
