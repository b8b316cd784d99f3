"""Calls per op type and precision on the sample models, and the user's changes to them."""

import pytest

import ampc
from models import samples
from tests.conversion.judging import DTYPES, convert, decisions, lowered, with_weights
from tests.helpers import parse


def low_calls(name, level, placement, dtype="float16", **lists):
    model = samples.FORWARD[name]()
    report = convert(model, dtype, level, ampc.OpLists(**lists), placement, probe=False).report
    return {op: n[dtype] for op, n in report.ops.items() if dtype in n and op != "Cast"}


PRODUCTS = {
    "add_weight": {},
    "conv": {"Conv": 1, "MatMul": 1},
    "embedding": {"MatMul": 1},
    "mlp": {"MatMul": 2},
    "loop": {"MatMul": 1},
}
BESIDE_THE_PRODUCTS = {
    ("add_weight", "O1", "follow"): {},
    ("add_weight", "O2", "follow"): {"Add": 1},
    ("add_weight", "O1", "promote"): {},
    ("add_weight", "O2", "promote"): {},
    ("add_weight", "O1", "optimal"): {},
    ("add_weight", "O2", "optimal"): {},
    ("conv", "O1", "follow"): {"Add": 1},
    ("conv", "O2", "follow"): {"Add": 1, "Softmax": 1},
    ("conv", "O1", "promote"): {},
    ("conv", "O2", "promote"): {"Add": 1, "Softmax": 1},
    ("conv", "O1", "optimal"): {"Add": 1, "Flatten": 1, "Relu": 1},
    ("conv", "O2", "optimal"): {"Add": 1, "Flatten": 1, "Relu": 1, "Softmax": 1},
    ("embedding", "O1", "follow"): {"Add": 1, "Dropout": 1},
    ("embedding", "O2", "follow"): {"Add": 1, "Dropout": 1, "Gather": 1, "Mul": 1},
    ("embedding", "O1", "promote"): {},
    ("embedding", "O2", "promote"): {"Add": 1, "Dropout": 1, "Gather": 1, "Mul": 1},
    ("embedding", "O1", "optimal"): {"Add": 1, "Dropout": 1, "Gather": 1, "Mul": 1},
    ("embedding", "O2", "optimal"): {"Add": 1, "Dropout": 1, "Gather": 1, "Mul": 1},
    ("mlp", "O1", "follow"): {"Add": 2, "Dropout": 1, "Relu": 1},
    ("mlp", "O2", "follow"): {"Add": 2, "Dropout": 1, "Relu": 1},
    ("mlp", "O1", "promote"): {},
    ("mlp", "O2", "promote"): {"Add": 2, "Dropout": 1, "Relu": 1},
    ("mlp", "O1", "optimal"): {"Add": 2, "Dropout": 1, "Relu": 1},
    ("mlp", "O2", "optimal"): {"Add": 2, "Dropout": 1, "Relu": 1},
    ("loop", "O1", "follow"): {"Add": 1},
    ("loop", "O2", "follow"): {"Add": 1},
    ("loop", "O1", "promote"): {},
    ("loop", "O2", "promote"): {"Add": 1},
    ("loop", "O1", "optimal"): {"Add": 1, "Loop": 1},
    ("loop", "O2", "optimal"): {"Add": 1, "Loop": 1},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("placement", ["follow", "promote", "optimal"])
@pytest.mark.parametrize("name", samples.FORWARD)
def test_calls_at_each_level(name, placement, dtype):
    assert low_calls(name, "O0", placement, dtype) == {}
    assert low_calls(name, "OD", placement, dtype) == PRODUCTS[name]
    for level in ("O1", "O2"):
        expected = PRODUCTS[name] | BESIDE_THE_PRODUCTS[name, level, placement]
        assert low_calls(name, level, placement, dtype) == expected, level


@pytest.mark.parametrize(
    ("level", "expected"),
    [("O1", {"conv", "fc/matmul"}), ("O2", {"conv", "fc/matmul", "fc/add", "softmax"})],
)
def test_a_step_promotes_its_forward_nodes_as_a_conversion_does(level, expected):
    amp = ampc.decorate(ampc.optim.SGD(), level=level, placement="promote")
    rows = amp.minimize(samples.conv(), "mse:probabilities").report.nodes
    own = {node.name for node in samples.conv().graph.node}
    assert {row.name for row in rows if row.name in own and row.precision == "float16"} == expected


def test_a_glob_may_name_what_a_rewrite_drops():
    text = "g (float[4, 8] x) => (float[4, 8] y) { [copy] a = Identity(x) y = MatMul(a, w) }"
    amp = ampc.decorate(ampc.optim.SGD(), ampc.OpLists(fp32_nodes=["copy"], fp32_tensors=["a"]))
    rows = amp.minimize(with_weights(parse(text), w=(8, 8)), "mse:y").report.nodes
    assert "copy" not in [row.name for row in rows]


def chain():
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        ["body/first"] a = MatMul(x, w)
        ["body/act"] b = Relu(a)
        ["head/second"] c = MatMul(b, v)
        ["head/out"] y = Softmax(c)
    }"""
    return with_weights(parse(text), w=(8, 8), v=(8, 8))


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, {"a", "b", "c"}),
        ({"low": ["Softmax"]}, {"a", "b", "c", "y"}),
        ({"gray": ["Softmax"]}, {"a", "b", "c", "y"}),
        ({"fp32": ["Relu"]}, {"a", "c"}),
        ({"fp32": "MatMul"}, set()),
        ({"fp32_nodes": ["head/*"]}, {"a", "b"}),
        ({"fp32_nodes": ["head/out"], "low": ["Softmax"]}, {"a", "b", "c"}),
        ({"fp32_tensors": ["b"]}, {"a"}),
        ({"fp32_tensors": ["v"]}, {"a", "b"}),
        ({"only": ["head/*"]}, {"c"}),
    ],
)
def test_the_users_choices(lists, expected):
    assert lowered(convert(chain(), "fp16", "o1", ampc.OpLists(**lists), "follow")) == expected


def test_a_guard_matches_exporter_scopes():
    model = chain()
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'fc.2']")
    assert lowered(convert(model, op_lists=ampc.OpLists(only=["fc.*"]))) == {"c"}


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"low": ["Add"], "fp32": ["Add"]}, "Add is on both the low list and the fp32 list"),
        ({"low": ["Matmul"]}, "did you mean 'MatMul'"),
        ({"fp32_nodes": ["haed/out"]}, "matches no node or scope; did you mean 'head/out'"),
        ({"fp32_tensors": ["nothing*"]}, "matches no tensor"),
        ({"only": [3]}, "only must be a list of strings"),
    ],
)
def test_bad_choices_are_refused(lists, message):
    with pytest.raises(ampc.AmpcError, match=message):
        convert(chain(), op_lists=ampc.OpLists(**lists))


@pytest.mark.parametrize("operands", ["a, e", "e, a"])
def test_follow_ignores_operand_order(operands):
    text = f"""g (float[8, 8] x) => (float[8, 8] y) {{
        a = MatMul(x, x) e = Exp(x) y = Add({operands}) }}"""
    assert lowered(convert(parse(text), level="O1", placement="follow")) == {"a"}


def test_a_missing_kernel_outranks_the_user_and_the_user_a_safety_rule():
    text = """g (float[8, 8] x) => (float[8, 8] y, float[8, 8] z) <float big = {1e6}>
        { y = Atan(x) z = Mul(x, big) }"""
    with pytest.warns(ampc.AmpcWarning, match="overrides the safety rule 'range'"):
        result = ampc.convert(parse(text), op_lists=ampc.OpLists(low=["Atan", "Mul"]), probe=False)
    assert decisions(result) == {"y": ("float32", "kernel"), "z": ("float16", "user")}
    other = convert(parse(text), op_lists=ampc.OpLists(low=["Atan"]), target="onnx", probe=False)
    assert lowered(other) == {"y"}


def test_unknown_ops_stay_fp32_and_are_counted():
    text = """g (float[8, 8] x) => (float[8, 8] y) {
        a = MatMul(x, x) b = custom.Odd(a) y = MatMul(b, x) }"""
    result = convert(parse(text))
    assert lowered(result) == {"a", "y"}
    assert result.report.unknown_ops == {"custom.Odd": 1}
    assert result.report.check is None
    assert "unchecked" in result.report.warnings[0]
