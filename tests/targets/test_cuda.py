"""What CUDA's kernels compute in: each fact in the emulator, and the rule that heeds it."""

import numpy as np
import pytest

from ampc.runtime import providers
from ampc.runtime.calibration import record_baseline
from ampc.runtime.devices import resolve_device
from tests.conversion.judging import convert, decisions, normal, run_rounded, with_weights
from tests.helpers import parse, relative_error
from tests.null_device import counting

TYPES = {"float16": 10, "bfloat16": 16}


def emulate(body, x, dtype="float16", dynamic=(), **weights):
    """``body`` computes ``r`` from ``h``, which is ``x`` in 16 bits, and ``w16`` for a weight."""
    to, x = TYPES[dtype], np.asarray(x, np.float32)
    shape = ", ".join(f"n{axis}" if axis in dynamic else str(n) for axis, n in enumerate(x.shape))
    casts = " ".join(f"{name}16 = Cast<to = {to}>({name})" for name in weights if name != "axes")
    text = f"""g (float[{shape}] x) => (float[] y)
        {{ h = Cast<to = {to}>(x) {casts} {body} y = Cast<to = 1>(r) }}"""
    return run_rounded(with_weights(parse(text, 21), **weights), {"x": x})["y"]


def cause(body, shape, dtype="float16", data=None, last="r", **weights):
    """Of the node that gives ``r``, after a product; None if it is lowered."""
    width = int(shape.split(",")[-1])
    text = (
        f"g (float[{shape}] x) => (float[] y) {{ h = MatMul(x, w) {body} y = Add({last}, {last}) }}"
    )
    model = with_weights(parse(text), w=np.eye(width), **weights)
    precision, why = decisions(convert(model, dtype, data=data, probe=data is not None))["r"]
    return None if precision == dtype or why == "placement" else why


def test_a_sum_over_leading_axes_is_added_up_in_16_bits():
    x = np.abs(normal(32_768, 32))
    exact = x.mean(0, keepdims=True)
    mean = "r = ReduceMean(h, axes)"
    assert 0.1 < relative_error(emulate(mean, x, "bfloat16", axes=[0]), exact) < 0.5
    assert relative_error(emulate(mean, x.T, "bfloat16", axes=[1]), exact.T) < 5e-3
    for batch, is_atomic in ((1, True), (2, False)):  # sizes of 1 do not count
        got = emulate(mean, [x] * batch, "bfloat16", dynamic=[0], axes=[1])
        assert (relative_error(got[0], exact) > 0.1) == is_atomic


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ("4096, 32", [0], "accumulation"),
        ("N, 32", [0], "accumulation"),
        ("N, 4096, 32", [1], "accumulation"),  # N may be 1
        ("1, 4096, 32", [1], "accumulation"),
        ("2, 4096, 32", [1], None),
        ("2, N, 32", [1], None),
        ("64, 32", [0], None),
        ("N, M, 768", [2], None),
    ],
)
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean"])
def test_a_sum_that_may_be_atomic_stays_fp32(op, shape, axes, expected):
    assert cause(f"r = {op}(h, axes)", shape, "bfloat16", axes=axes) == expected


def test_a_transpose_does_not_hide_a_sum_over_leading_axes():
    assert (
        cause("t = Transpose(h) r = ReduceSum(t, axes)", "512, 32", "bfloat16", axes=[1])
        == "accumulation"
    )


def reduces_atomically(model, feeds):
    from tests.null_device import plan

    return any("reduce_matrix_rows" in name for name in plan.plan(model, feeds)["kernels"])


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((512, 32), 0, True),
        ((1, 512, 32), 1, True),
        ((2, 512, 32), 1, False),
        ((32, 512), 1, False),
    ],
)
def test_the_provider_picks_its_atomic_kernel_as_the_target_says(
    shape, axis, expected, null_device, tmp_path
):
    text = f"g (float{list(shape)} x) => (float[] y) {{ y = ReduceSum(x, axes) }}"
    path = tmp_path / "sum.onnx"
    path.write_bytes(with_weights(parse(text), axes=[axis]).SerializeToString())
    assert null_device.call(reduces_atomically, path, {"x": normal(*shape)}) == expected


@pytest.mark.parametrize(("count", "mean", "why"), [(65_000, 1e-3, None), (65_520, 0, "setting")])
def test_a_mean_rounds_its_divisor(count, mean, why):
    x = np.full((2, count), 1e-3, np.float32)
    np.testing.assert_allclose(emulate("r = ReduceMean(h, axes)", x, axes=[1]), mean, rtol=2e-3)
    data = {"x": x.reshape(2, -1, 8)}
    assert cause("r = ReduceMean(h, axes)", f"2, {count // 8}, 8", data=data, axes=[1, 2]) == why


NORM = "r = InstanceNormalization(h, gain16, bias16)"
AFFINE = {"gain": np.ones(3), "bias": np.full(3, 0.5)}


def test_instance_norm_rounds_its_variance_at_a_batch_above_one():
    x = normal(2, 3, 64) * 400
    assert (emulate(NORM, x, dynamic=[0], **AFFINE) == 0.5).all()
    assert emulate(NORM, x[:1], dynamic=[0], **AFFINE).std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("batch", "size", "epsilon", "expected"),
    [
        ("2", 100, 1e-5, "variance"),
        ("N", 100, 1e-5, "variance"),
        ("N", None, 1e-5, "variance"),
        ("2", 1, 1e-9, "setting"),
        ("2", 1, 1e-5, None),
        ("1", 100, 1e-9, None),
    ],
)
def test_instance_norm_is_lowered_only_where_its_variance_fits(batch, size, epsilon, expected):
    body = f"r = InstanceNormalization<epsilon = {epsilon:.12f}>(h, gain, bias)"
    data = size and {"x": normal(2 if batch == "2" else 1, 3, 64) * size}
    assert cause(body, f"{batch}, 3, 64", data=data, **AFFINE) == expected


def test_scalings_on_both_sides_of_a_product_are_rounded_as_one_alpha():
    weights = {"w": np.eye(4) * 100, "s": np.float16(1e-4)}
    body = "a = Mul(h, s) p = MatMul(a, w16) r = Mul(p, s)"
    assert (emulate(body, np.full((2, 4), 1e4), **weights) == 0).all()
    assert emulate("a = Mul(h, s) r = MatMul(a, w16)", np.full((2, 4), 1e4), **weights).all()
    assert (
        cause("a = Mul(h, s) r = MatMul(a, w) p = Mul(r, s)", "2, 4", last="p", s=1e-4) == "setting"
    )
    assert cause("r = Gemm<alpha = 0.00000001>(h, w)", "2, 4") == "setting"
    assert cause("r = Gemm<alpha = 0.125>(h, w)", "2, 4") is None


def test_a_cumulative_sum_stalls():
    got = emulate("r = CumSum(h, axes)", np.ones((1, 3000)), axes=np.array(1))
    assert got[0, [99, 2047, -1]].tolist() == [100, 2048, 2048]


@pytest.mark.parametrize(
    "flags", ["", "<reverse = 1>", "<exclusive = 1>", "<reverse = 1, exclusive = 1>"]
)
@pytest.mark.parametrize("axis", [0, -2, 2])
def test_a_short_cumulative_sum_is_exact(flags, axis):
    x = np.arange(24).reshape(2, 3, 4)
    turned = np.flip(x, axis) if "reverse" in flags else x
    sums = turned.cumsum(axis) - turned * ("exclusive" in flags)
    expected = np.flip(sums, axis) if "reverse" in flags else sums
    np.testing.assert_array_equal(
        emulate(f"r = CumSum{flags}(h, axes)", x, axes=np.array(axis)), expected
    )


def test_an_lstm_keeps_its_cell_in_16_bits():
    # Gates of 1 and an input of 1e-4 at each step: the cell stalls at 0.25, short of 0.4.
    weights = {"w": np.zeros((1, 4, 1)), "b": [[20, 20, 20, 1e-4, 0, 0, 0, 0]]}
    body = "y1, y2, r = LSTM<hidden_size = 1>(h, w16, w16, b16)"
    assert emulate(body, np.zeros((4000, 1, 1)), dynamic=[0], **weights).item() == 0.25


def test_elu_cancels_near_zero_and_sign_drops_nan():
    assert emulate("r = Elu(h)", [-1e-4, 2]).tolist() == [0, 2]
    assert emulate("r = Sign(h)", [np.nan, -2, 3]).tolist() == [0, -1, 1]


@pytest.mark.parametrize(("flag", "expected"), [(0, ("float32", "host")), (1, ("float16", "list"))])
def test_a_gru_that_cudnn_does_not_take_stays_fp32(flag, expected):
    text = f"""g (float[5, 2, 4] x) => (float[5, 1, 2, 4] y)
        {{ y = GRU<hidden_size = 4, linear_before_reset = {flag}>(x, w, w) }}"""
    model = with_weights(parse(text), w=normal(1, 12, 4) / 3)
    assert decisions(convert(model))["y"] == expected


def calibration_and_check(depth):
    """The most that calibration reserves, and each session's ``use_tf32``."""
    from ampc.passes.manager import load_normalized

    body = " ".join(f"h{n + 1} = Tanh(h{n})" for n in range(depth))
    model = load_normalized(parse(f"g (float[N] h0) => (float[N] h{depth}) {{ {body} }}"))
    device, start, settings = resolve_device("cuda", "cuda"), providers.start, []
    providers.start = lambda *given: settings.append(given[-1]["use_tf32"]) or start(*given)
    try:
        with counting() as counts:
            batches = [{"h0": np.zeros(2**20, np.float32)}] * 3
            baseline = record_baseline(model, batches, device, lambda _: None)
        baseline.errors(model)
    finally:
        providers.start = start
    return counts["peak_reserved_bytes"], settings


def test_calibration_holds_few_tensors_and_a_check_runs_what_is_deployed(null_device):
    reserved, tf32 = null_device.call(calibration_and_check, 64)
    assert 4 * 2**20 < reserved < 12 * 4 * 2**20  # of 64 tensors of 4 MB
    assert tf32 == ["0", "1"]  # without TF32, 16-bit convolutions lose the tensor cores too
