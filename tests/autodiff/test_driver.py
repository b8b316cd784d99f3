import numpy as np
import pytest

from ampc.autodiff import differentiate, gradient_rule, table
from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.edit import prune
from ampc.graph.query import nodes, values_by_name
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError
from tests.autodiff import cases
from tests.autodiff.checking import case, normalized, run, with_gradients
from tests.helpers import parse

X = np.array([[1, -2], [3, 4]], np.float32)
ONES = np.ones((2, 2), np.float32)


def model_of(body, inputs="float[2,2] x, float[2,2] w"):
    return normalized(
        parse(f"g ({inputs}) => (float loss) {{ {body} loss = ReduceSum<keepdims=0>(y) }}")
    )


def finished(model, found):
    for name, gradient in found.items():
        b = Builder(model)
        b.output(b.Identity(gradient), f"d_{name}")
    prune(model.graph)
    return model


def op_types(model):
    return [node.op_type for node in nodes(model.graph)]


@pytest.fixture
def own_table():
    tables = [(found, found.copy()) for found in (table.RULES, table.EXPANSIONS, table.NO_GRADIENT)]
    yield
    for found, before in tables:
        found.clear()
        found.update(before)


def test_the_seed_scales_the_gradients():
    model = model_of("y = Mul(x, w)")
    seed = Builder(model).input("scale", FLOAT, []).value
    finished(model, differentiate(model, "loss", ["w"], seed=seed))
    got = run(model, {"x": X, "w": ONES, "scale": np.array(8, np.float32)})
    np.testing.assert_array_equal(got["d_w"], 8 * X)


def test_a_parameter_without_a_gradient_is_left_out():
    model = model_of("f = Floor(w) y = Mul(x, f)")
    assert list(differentiate(model, "loss", ["x", "w"])) == ["x"]


def test_only_what_the_parameters_need_remains():
    model = model_of("d = Det(x) h = Mul(x, d) y = MatMul(h, w)")
    finished(model, differentiate(model, "loss", ["w"]))
    assert op_types(model).count("Gemm") == 1


def test_backward_nodes_know_their_forward_node():
    model = model_of("a = Tanh(w) y = Mul(a, w)")
    forward = set(model.graph)
    finished(model, differentiate(model, "loss", ["w"]))
    added = [node for node in model.graph if node not in forward][:-1]
    assert {marks.role(node) for node in added} == {marks.Role.BACKWARD}
    assert {node.meta[marks.ORIGINS][0] for node in added} == forward
    assert [node.op_type for node in added if marks.SUMS_GRADIENTS in node.meta] == ["Add"]


def test_a_parameters_starting_value_is_not_taken_for_a_constant():
    model = normalized(
        parse("g (float[2] x, float p) => (float[2] y) <float p = {2}> { y = Pow(x, p) }")
    )
    b = Builder(model)
    finished(model, differentiate(model, b.ReduceSum(model.graph.outputs[0]).name, ["x"]))
    got = run(model, {"x": np.array([1, 2], np.float32), "p": np.array(3, np.float32)})
    np.testing.assert_allclose(got["d_x"], [3, 12], rtol=1e-6)


BRANCH = """c = Cast<to=9>(k) y = If(c) <then_branch = t () => (float[] a) { [odd] a = Det(h) },
    else_branch = e () => (float[] b) { b = ReduceSum<keepdims=0>(x) }>"""


@pytest.mark.parametrize("body", ["[odd] d = Det(h) y = Mul(d, x)", BRANCH])
def test_an_op_without_a_rule_is_named_with_what_it_cuts_off(body):
    model = model_of(f"h = Tanh(w) {body}", "float[2,2] x, float[2,2] w, int64 k")
    with pytest.raises(AmpcError, match=r"Det node 'odd'.*no gradient rule.*parameters .*'w';"):
        differentiate(model, "loss", ["x", "w"])


@pytest.mark.parametrize(
    ("loss", "parameter", "message"),
    [("los", "w", "did you mean 'loss'"), ("y", "w", "one element"), ("loss", "i", "not a float")],
)
def test_bad_requests_are_refused(loss, parameter, message):
    with pytest.raises(AmpcError, match=message):
        differentiate(model_of("i = Shape(x) y = Mul(x, w)"), loss, [parameter])


@pytest.mark.parametrize("op", ["Round", "Tanh", "Mish"])
def test_a_users_rule_replaces_the_built_in_one(own_table, op):
    @gradient_rule(op)
    def straight_through(op, dy):
        return dy * 3

    model = model_of(f"y = {op}(w)")
    finished(model, differentiate(model, "loss", ["w"]))
    np.testing.assert_array_equal(run(model, {"x": X, "w": X})["d_w"], 3 * ONES)


def test_a_users_rule_covers_another_domain(own_table):
    gradient_rule("Twice", domain="custom")(lambda op, dy: dy * 2)
    model = model_of("t = custom.Twice(w) y = Add(t, x)")
    assert differentiate(model, "loss", ["w"])["w"].shape == [2, 2]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda op, dy: op.b.ReduceSum(dy, [0]), r"has shape \(1, 2\), not \(2, 2\)"),
        (lambda op, dy: (dy, dy), "2 gradients for 1 operands"),
        (lambda op, dy: op.b.Shape(dy), "INT64, not FLOAT"),
        (lambda op, dy: 1.0, "not a tensor"),
    ],
)
def test_a_wrong_rule_is_caught(own_table, rule, message):
    gradient_rule("Tanh")(rule)
    with pytest.raises(AmpcError, match=f"Tanh node.*{message}"):
        differentiate(model_of("y = Tanh(w)"), "loss", ["w"])


def test_a_result_that_a_rule_does_not_cover_is_refused():
    model = model_of("n, y = LayerNormalization(w, x)")
    with pytest.raises(AmpcError, match="does not cover the result 'y'"):
        differentiate(model, "loss", ["w"])


def test_expanded_ops_keep_their_results_names():
    model = model_of("named = Mish(w) y = Mul(named, x)")
    differentiate(model, "loss", ["w"])
    assert "named" in values_by_name(model.graph)
    assert "Mish" not in op_types(model)


def test_static_shapes_leave_no_shape_arithmetic_and_no_new_control_flow():
    for item in (*cases.RECURRENT[:2], *cases.WINDOWS[:9], *cases.NORMS[:8], *cases.PRODUCTS[:8]):
        parameters = [name for name, array in item.feeds().items() if array.dtype.kind == "f"]
        found = op_types(with_gradients(item.proto(dynamic=False), parameters))
        assert not {"Shape", "Size", "NonZero", "Loop", "Scan"} & set(found), item


def test_one_graph_serves_whichever_side_is_broadcast():
    model = with_gradients(case("y = Mul(x, x1)", x=(2,), x1=(2,)).proto(dynamic=True), ["x"])
    for mine, other, expected in ((1, 3, [3]), (3, 1, [1, 1, 1]), (2, 2, [1, 1]), (1, 0, [0])):
        sizes = {"x": mine, "x1": other, "w_y": np.broadcast_shapes(mine, other)}
        got = run(model, {name: np.ones(size, np.float32) for name, size in sizes.items()})
        np.testing.assert_array_equal(got["d_x"], expected)


def test_operands_of_unknown_rank_broadcast():
    model = model_of("y = Mul(x, w)", "float[] x, float[2] w")
    got = run(finished(model, differentiate(model, "loss", ["w"])), {"x": X, "w": X[0]})
    np.testing.assert_array_equal(got["d_w"], X.sum(0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = Max(x, x1)", [1, 1]),
        ("y = Min(x1, x)", [0, 0]),
        ("y = ReduceMax(x)", [1, 0]),
        ("y = ReduceL2(x)", [0, 0]),
        ("y = Relu(x)", [0, 0]),
        ("y = LpNormalization(x)", [0, 0]),
    ],
)
def test_ties_and_origins(text, expected):
    model = with_gradients(case(text, x=(2,), x1=(2,)).proto(dynamic=False), ["x"])
    feeds = {"x": np.zeros(2, "f"), "x1": np.zeros(2, "f")}
    weight = np.ones(model.graph.inputs[-1].shape.numpy(), "f")
    np.testing.assert_array_equal(run(model, feeds | {"w_y": weight})["d_x"], expected)


def test_a_fully_masked_row_of_attention_has_a_finite_gradient():
    text = "s = Add(x, m) p = Softmax(s) n = IsNaN(p) y = Where(n, z, p)"
    item = case(text, x=(2, 2), m=[[0, 0], [-np.inf, -np.inf]], z=[0.0])
    got = run(with_gradients(item.proto(dynamic=False), ["x"]), item.feeds() | {"w_y": X})["d_x"]
    assert got[0].all()
    np.testing.assert_array_equal(got[1], 0)


def test_repeated_rows_lose_no_gradient_on_several_threads():
    """The CPU provider's ScatterND would: its threads add to one row without a lock."""
    item = case("y = Gather(x, i)", x=(2, 384), i=np.zeros(20_000, np.int64))
    feeds = item.feeds() | {"w_y": np.ones((20_000, 384), np.float32)}
    got = run(with_gradients(item.proto(dynamic=False), ["x"]), feeds, threads=4)["d_x"]
    np.testing.assert_array_equal(got[0], 20_000)


@pytest.mark.parametrize("unnamed", [{"dim_param": "?"}, {"dim_value": -1}, {}])
def test_unnamed_sizes_are_not_taken_to_be_equal(unnamed):
    item = case("s = Shape(x) t = Add(x, x1) y = Reshape(t, s)", x=(2, 3), x1=(1, 3))
    proto = item.proto(dynamic=True)
    for dim in (dim for value in proto.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.CopyFrom(type(dim)(**unnamed))
    feeds = item.feeds() | {"w_y": np.ones((2, 3), np.float32)}
    got = run(with_gradients(proto, ["x1"]), feeds)
    np.testing.assert_array_equal(got["d_x1"], [[2, 2, 2]])


def test_a_tied_embedding_needs_no_blank_table():
    item = case("e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)", w=(9, 2), i=cases.REPEATS)
    found = op_types(with_gradients(item.proto(dynamic=False), ["w"]))
    assert "ScatterElements" in found
    assert "ConstantOfShape" not in found
