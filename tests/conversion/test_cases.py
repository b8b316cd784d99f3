"""Cases, each of which provokes one known conversion fault."""

import numpy as np
import onnx
import pytest

from ampc.graph import ops
from tests.conversion.judging import (
    DTYPES,
    TOLERANCE,
    convert,
    judged_error,
    load_error,
    outputs_of,
    run_on_webgpu,
    session,
    worst_error,
)
from tests.helpers import CASES, case_names

NO_BFLOAT16_KERNELS = {"LSTM", "GRU"}
SEEN_ONLY_BY_RUNNING = {"start_token_outlier"}
CONVERSIONS = [
    ("float16", "data"),
    ("float16", "probe"),
    ("float16", "rules"),
    ("bfloat16", "data"),
]


def arrays(name, kind):
    return dict(np.load(CASES / name / f"{kind}.npz"))


def interface(model, fed):
    stored = {tensor.name for tensor in model.graph.initializer} - set(fed)
    ends = [*(v for v in model.graph.input if v.name not in stored), *model.graph.output]
    return [(value.name, value.type.tensor_type.elem_type) for value in ends]


@pytest.mark.parametrize(
    ("name", "dtype", "source"),
    [
        (name, dtype, source)
        for name in case_names()
        for dtype, source in CONVERSIONS
        if source != "rules" or name not in SEEN_ONLY_BY_RUNNING
    ],
)
def test_case_is_right_and_mostly_in_16_bits(name, dtype, source):
    path, feeds = CASES / name / "model.onnx", arrays(name, "feeds")
    result = convert(path, dtype, data=feeds if source == "data" else None, probe=source != "rules")
    assert interface(result.model, feeds) == interface(onnx.load(path), feeds)
    assert judged_error(result.model, feeds, arrays(name, "expected")) <= TOLERANCE[dtype]
    if (dtype, source) == ("float16", "probe"):
        assert load_error(result.model, "CPUExecutionProvider") is None
    lowerable = ops.HEAVY - (NO_BFLOAT16_KERNELS if dtype == "bfloat16" else set())
    heavy = [row.precision for row in result.report.nodes if row.op in lowerable]
    assert heavy.count(dtype) >= len(heavy) / 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", case_names())
def test_case_loads_on_cuda_and_converting_twice_changes_nothing(
    name, dtype, null_device, tmp_path
):
    once, twice = tmp_path / "1" / "model.onnx", tmp_path / "2" / "model.onnx"
    convert(CASES / name / "model.onnx", dtype, data=CASES / name / "feeds.npz").save(once)
    assert null_device.loads(once)
    convert(once, dtype).save(twice)
    assert twice.read_bytes() == once.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", case_names())
def test_case_is_right_on_a_real_gpu(name, dtype):
    feeds = arrays(name, "feeds")
    result = convert(CASES / name / "model.onnx", dtype, data=feeds, device="cpu")
    outputs = outputs_of(session(result.model, "CUDAExecutionProvider"), feeds)
    assert worst_error(outputs, arrays(name, "expected")) <= TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.webgpu
@pytest.mark.parametrize("name", case_names())
def test_case_is_right_on_webgpu(name):
    """The provider runs every case rightly in fp32, so none is excused."""
    path, feeds, expected = (
        CASES / name / "model.onnx",
        arrays(name, "feeds"),
        arrays(name, "expected"),
    )
    result = convert(path, data=feeds, target="webgpu", device="cpu")
    error = worst_error(run_on_webgpu(result.model, feeds), expected)
    assert error <= 1e-2, (
        f"in fp32 the error is {worst_error(run_on_webgpu(path, feeds), expected)}"
    )
