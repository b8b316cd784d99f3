"""Every float node test of the onnx package, with its ops forced into 16 bits."""

import warnings

import onnx
import pytest

import ampc
from ampc.precision.op_lists import default_lists
from tests.conversion.judging import DTYPES, convert, load_error

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# CUDA refuses these in fp32 too, so only the CPU provider can say that they still load.
NOT_ON_CUDA = {"test_batchnorm_example_training_mode", "test_batchnorm_epsilon_training_mode"}


def float_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        ends = (*case.model.graph.input, *case.model.graph.output)
        if any("elem_type: 1\n" in str(value.type) for value in ends):
            yield case.name, case.model


def ops_in(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from ops_in(attribute.g)


def sweep(share, shares):
    """Runs on the null device. Returns the failures, and how many models were tried and lowered."""
    failures, tried, lowered = [], 0, 0
    for name, model in list(float_node_tests())[share::shares]:
        if load_error(model, CPU):
            continue
        forced = ampc.OpLists(low=sorted(set(ops_in(model.graph)) & set(default_lists("float16"))))
        for dtype in DTYPES:
            try:
                result = convert(model, dtype, "O2", forced, probe=False)
            except Exception as error:
                failures.append(f"{name} in {dtype}: {error!r}"[:400])
                continue
            error = load_error(result.model, CUDA)
            if name in NOT_ON_CUDA:
                error = None if load_error(model, CUDA) else "the original loads now"
            if error := error or (dtype == "float16" and load_error(result.model, CPU)):
                failures.append(f"{name} in {dtype}: {error}")
            tried += 1
            lowered += any(dtype in counts for counts in result.report.ops.values())
    return failures, tried, lowered


@pytest.mark.parametrize("share", range(2))
@pytest.mark.slow
def test_each_converts_to_a_valid_model_that_still_loads(null_device, share):
    failures, tried, lowered = null_device.call(sweep, share, 2)
    assert not failures, "\n".join(failures)
    assert tried > 800
    assert lowered > 0.6 * tried


def test_every_standard_op_is_on_one_list():
    standard = {s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain}
    for dtype in DTYPES:
        assert not standard - set(default_lists(dtype))
