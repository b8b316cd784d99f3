"""What is proved of shapes is true, and as much is proved as later passes need."""
# ruff: noqa: E501  (one case to a line)

import itertools

import numpy as np
import onnx
import pytest

import ampc
from ampc.graph.edit import copy_model
from ampc.graph.io.save import to_proto
from ampc.graph.normalize import normalize
from ampc.graph.query import values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import parse as size
from ampc.graph.shapes.symbolic import flat_contents
from tests.autodiff.checking import normalized
from tests.helpers import parse
from tests.shapes.graphs import Graph, scrambled
from tests.shapes.running import all_values, assert_inferred, run


def inferred(inputs, body, opset=23):
    """``body`` may give an operand as a list of numbers in braces."""
    head, *rest = body.replace("}", "{").split("{")
    stored = [f"int64[{text.count(',') + 1}] k{n} = {{{text}}}" for n, text in enumerate(rest[::2])]
    body = head + "".join(f"k{n}{text}" for n, text in enumerate(rest[1::2]))
    text = f"g ({inputs}) => (float[] x) <{', '.join([*stored, 'int64 one = {1}, int64 zero = {0}'])}> {{ {body} }}"
    return {value.name: value for value in values(normalized(parse(text, opset)).graph)}


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[B,P,4] x, float[B,S,4] z", "y = Concat<axis=1>(x, z)", "B_1; P + S; 4"),
        ("float[S] x", "y = Slice(x, {1}, {9999999999})", "Max(S - 1, 0)"),
        ("float[S] x", "y = Pad(x, {2, 1})", "S + 3"),
        ("float[1,2,H] x, float[4,2,3] w", "y = Conv<strides=[2],pads=[1,1]>(x, w)", "1; 4; (H+1)//2"),
        ("float[1,2,H] x, float[2,4,4] w", "y = ConvTranspose<strides=[2],pads=[1,1]>(x, w)", "1; 4; 2*H"),
        ("float[B,P,4] x, float[B,S,4] z", "c = Concat<axis=1>(x, z) y = Reshape(c, {-1, 2})", "2*B_1*(P + S); 2"),
        ("float[P] x, float[S] z", "p = Size(x) s = Size(z) e = Add(p, s) y = Range(p, e, one)", "S"),
        ("float[B,4,H,W] x", "y = DepthToSpace<blocksize=2>(x)", "B; 1; 2*H; 2*W"),
        ("float[B,6] x", "s = Shape(x) n = ReduceProd(s) y = Reshape(x, n)", "6*B"),
        ("float[B,6] x", "q = SplitToSequence<axis=1>(x) y = ConcatFromSequence<axis=0>(q)", "6*B; 1"),
        ("float[B,S,8] x, float[8] w", "y = com.microsoft.BiasGelu(x, w)", "B; S; 8"),
        ("float[B,2,S,8] x, float[B,2,P,8] z", 'o, y = Attention(x, x, x, "", z, z)', "B_1; 2; P + S; 8"),
        ("float[n] x, float[n] z", "y = Add(x, z)", "Broadcast(n_1, n_2)"),
        ("float[n,n] x", "y = Neg(x)", "n_1; n_2"),
        ("float[a,b] x, float[c,d] z", "y = Neg(z) p = MatMul(x, z)", "b; d"),
        ("float[a,b] x, float[c,d] z", 'y = Einsum<equation="ij,ij->j">(x, z)', "Broadcast(b, d)"),
    ],
)  # fmt: skip
def test_sizes_stay_formulas(inputs, body, expected):
    assert dims_of(inferred(inputs, body)["y"]) == tuple(map(size, expected.split(";")))


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("y = Unsqueeze(x, i)", 3),
        ("y = Squeeze(x, i)", 1),
        ("y = ReduceSum(x, i)", 2),
        ("y = ReduceMax<keepdims=0>(x, i)", 1),
        ("y = Slice(x, i, i, i)", 2),
        ("y = Reshape(x, i)", 1),
    ],
)
def test_ranks_follow_even_from_operands_that_are_fed(body, rank):
    assert len(dims_of(inferred("float[a,b] x, int64[1] i", body)["y"])) == rank


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Div({-7, 7}, {2})", (-3, 3)),
        ("y = Mod({-7, 7}, {2})", (1, 1)),
        ("y = Mod<fmod=1>({-7, 7}, {2})", (-1, 1)),
        ("y = Pow({2, 3}, {2})", (4, 9)),
        ("y = CumSum({0, 2, 3}, zero)", (0, 2, 5)),
        ("y = BitwiseAnd({6, 5}, {3})", (2, 1)),
        ("m = Reshape({1, 2, 3, 4}, {2, 2}) f = Slice(m, {-1}, {-9}, {0}, {-1}) y = Transpose(f)", (3, 1, 4, 2)),
        ("y = Cast<to=3>({300, 3})", (None, 3)),
        ("s = Shape(x) a, y = Split<num_outputs=2>(s)", (3,)),
    ],
)  # fmt: skip
def test_constants_fold_through_integer_ops(body, expected):
    assert flat_contents(inferred("float[a,3] x", body)["y"]) == expected


def test_what_one_branch_demands_does_not_hold_outside_it():
    model = normalized(
        parse("""g (float[a,b] x, float[c,d] z, bool go) => (float[] y) {
        y = If(go) <then_branch = t () => (float[] p) { p = MatMul(x, z) },
                    else_branch = e () => (float[] q) { q = Neg(x) }> }""")
    )
    x, z, _ = map(dims_of, model.graph.inputs)
    assert x[1] != z[0]


def test_random_graphs_have_the_shapes_that_were_inferred():
    formulas = 0
    for seed in range(100):
        graph = Graph(seed, steps=7)
        arrays = all_values(graph.proto(), graph.feeds)
        formulas += assert_inferred(normalized(scrambled(graph.proto(), seed)), arrays)
    assert formulas > 1000


@pytest.mark.parametrize("opset", [12, 21, 22])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pools_that_round_up_have_the_windows_that_the_runtime_gives(op, opset):
    for length, width, stride, pad in itertools.product((4, 5), (2, 3), (2, 3, 4), (0, 1)):
        window = f"kernel_shape=[{width},2],strides=[{stride},2],pads=[{pad},0,{pad},0],ceil_mode=1"
        feeds = {"x": np.arange(length * 3, dtype="f").reshape(1, 1, length, 3)}
        for declared in (length, "n"):
            proto = parse(
                f"""g (float[1,1,{declared},3] x) => (int64[4] s, float[] y)
                {{ p = {op}<{window}>(x) s = Shape(p) y = Neg(p) }}""",
                opset,
            )
            arrays, model = all_values(proto, feeds), normalized(proto)
            assert_inferred(model, arrays)
        proto.graph.input[0].type.tensor_type.shape.dim[2].dim_value = length
        for name, got in run(to_proto(normalized(proto)), feeds, optimize=True).items():
            np.testing.assert_array_equal(got, arrays[name])


def test_a_copy_keeps_the_declared_names():
    proto = parse("g (float[n,n] x) => (float[n,m] y) { y = Neg(x) }")
    copy = copy_model(normalized(proto))
    normalize(copy)
    assert to_proto(copy).graph.input == proto.graph.input
    assert to_proto(copy).graph.output == proto.graph.output


def test_a_written_model_keeps_its_names_and_claims_nothing_false():
    proto = parse("""g (float[n,2] x, float[n,2] z, float[?,2] u) => (float[n,2] y, float[7,2] v)
        <float[n,2] a, float[n,2] b> { a = Neg(x) b = Neg(z) y = Concat<axis=0>(a, b) v = Neg(u) }""")
    graph = ampc.convert(proto, level="O2", probe=False).model.graph
    assert (graph.input, graph.output) == (proto.graph.input, proto.graph.output)
    inner = {v.type.tensor_type.shape.dim[0].dim_param for v in graph.value_info}
    assert {"n_1", "n_2"} <= inner
    assert "n" not in inner
    onnx.checker.check_model(ampc.convert(proto, probe=False).model, full_check=True)
