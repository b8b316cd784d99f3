"""The 53 cases, each of which provokes one known conversion fault."""

import numpy as np
import onnx
import pytest

from ampc.precision.op_lists import LOW_OPS
from tests.conversion.judging import DTYPES, TOLERANCE, convert, run_rounded
from tests.helpers import CASES, case_names, relative_error

NO_BFLOAT16_KERNELS = {"LSTM", "GRU"}


def interface(model, fed):
    stored = {tensor.name for tensor in model.graph.initializer} - set(fed)
    ends = [*(v for v in model.graph.input if v.name not in stored), *model.graph.output]
    return [(value.name, value.type.tensor_type.elem_type) for value in ends]


@pytest.mark.parametrize("name", case_names())
@pytest.mark.parametrize(
    ("dtype", "source"),
    [("float16", "data"), ("float16", "probe"), ("float16", "rules"), ("bfloat16", "data")],
)
def test_case_is_right_and_mostly_in_16_bits(name, dtype, source):
    path, feeds = CASES / name / "model.onnx", dict(np.load(CASES / name / "feeds.npz"))
    result = convert(path, dtype, data=feeds if source == "data" else None, probe=source != "rules")
    assert interface(result.model, feeds) == interface(onnx.load(path), feeds)
    outputs = run_rounded(result.model, feeds)
    for output, expected in np.load(CASES / name / "expected.npz").items():
        if expected.dtype.kind == "f":
            assert relative_error(outputs[output], expected) <= TOLERANCE[dtype], output
        else:
            np.testing.assert_array_equal(outputs[output], expected)
    lowerable = LOW_OPS - (NO_BFLOAT16_KERNELS if dtype == "bfloat16" else set())
    heavy = [row.precision for row in result.report.nodes if row.op in lowerable]
    assert heavy.count(dtype) >= len(heavy) / 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", case_names())
def test_case_loads_on_cuda_and_converting_twice_changes_nothing(
    name, dtype, null_device, tmp_path
):
    once, twice = tmp_path / "1" / "model.onnx", tmp_path / "2" / "model.onnx"
    convert(CASES / name / "model.onnx", dtype, data=CASES / name / "feeds.npz").save(once)
    # cuDNN's stand-in cannot pack recurrent weights, in any type.
    assert null_device.load_error(CASES / name / "model.onnx") or null_device.loads(once)
    convert(once, dtype).save(twice)
    assert twice.read_bytes() == once.read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in case_names() if name != "already_fp16"])
def test_case_is_right_on_a_real_gpu(name, dtype):
    import ampc

    path, feeds = CASES / name / "model.onnx", CASES / name / "feeds.npz"
    result = convert(path, dtype, data=feeds, device="cpu")
    assert ampc.check(path, result.model, feeds, device="cuda").passed
