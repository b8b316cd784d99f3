import re

import pytest

from ampc.autodiff.table import EXPANSIONS, NO_GRADIENT, RULES
from ampc.graph.query import element_type, nodes, op_name, operands
from ampc.graph.schemas import signature_of, type_name
from ampc.graph.tensors import FLOATS
from ampc.targets import find_target
from tests.autodiff import cases
from tests.autodiff.checking import case, check

CUDA = find_target("cuda")


def lacks_kernel(node, model):
    signature = signature_of(node, model.opset_imports)
    types = {
        signature.input_variable(index): type_name(value.type)
        for index, value in enumerate(node.inputs)
        if element_type(value) in FLOATS
    }
    quirk = node.inputs and CUDA.quirk(node, element_type(operands(node)[0]))
    return quirk or not CUDA.runs(op_name(node), signature, types)


@pytest.mark.parametrize("case", cases.ALL, ids=str)
def test_gradients_match_finite_differences_and_have_cuda_kernels(case):
    for model in check(case):
        built = [node for node in nodes(model.graph) if "/" in node.name]
        recomputed = set(re.findall(r"= (\w+)", case.text)) if "body" in case.text else set()
        assert {n.op_type for n in built if lacks_kernel(n, model)} <= {"Constant", *recomputed}


def test_every_rule_is_exercised():
    spelled = {name for case in cases.ALL for name in re.findall(r"= ([\w.]+)", case.text)}
    # Rounding has no slope to compare with. tests/finetuning has the references for these.
    straight_through = {"DynamicQuantizeLinear", "com.microsoft.DequantizeLinear"}
    assert {*RULES, *EXPANSIONS, *NO_GRADIENT} - spelled == straight_through


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_batch_first_recurrence_matches_its_transposed_form(op):
    """The CPU provider has no kernel for ``layout=1``, so the reference transposes around 0."""
    width = {"LSTM": 8, "GRU": 6, "RNN": 2}[op]
    inputs = {"x": (3, 4, 2), "w": (2, width, 2), "r": (2, width, 2), "h": (3, 2, 2)}
    call = f'{op}<hidden_size=2,direction="bidirectional"'
    reference = f"""a = Transpose<perm=[1,0,2]>(x) g = Transpose<perm=[1,0,2]>(h)
        all, last = {call}>(a, w, r, "", "", g)
        y = Transpose<perm=[2,0,1,3]>(all) y1 = Transpose<perm=[1,0,2]>(last)"""
    check(
        case(f'y, y1 = {call},layout=1>(x, w, r, "", "", h)', dynamic_axes=(0, 1), **inputs),
        reference,
    )
