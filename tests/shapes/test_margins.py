"""A length that the graph computes by Div is a Conv's own, since a Conv's window must fit."""

import numpy as np
import pytest

from ampc.graph.query import values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import parse as size
from ampc.graph.shapes.symbolic import contents
from tests.autodiff.checking import normalized
from tests.helpers import parse
from tests.shapes.running import all_values, assert_inferred

SPEECH = [(10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2)]


def stack(windows, layer):
    """Strided layers, after the arithmetic by which PyTorch's exporter foretells their length."""
    stored, lengths, layers = ["int64[1] one = {1}"], ["n0 = Shape<start=2>(x0)"], []
    for i, (width, stride) in enumerate(windows):
        stored += [
            f"int64[1] width{i} = {{{width}}}, int64[1] stride{i} = {{{stride}}}",
            f"float[1,1,{width}] w{i} = {{{', '.join(['1'] * width)}}}",
        ]
        lengths.append(
            f"room{i} = Sub(n{i}, width{i}) moves{i} = Div(room{i}, stride{i}) "
            f"n{i + 1} = Add(moves{i}, one)"
        )
        names = {"x": f"x{i}", "y": f"x{i + 1}", "w": f"w{i}", "n": f"n{i + 1}"}
        layers.append(layer.format(stride=stride, **names))
    last = len(windows)
    return parse(
        f"g (float[1,1,L] x0) => (float[1,1,?] x{last}, int64[1] n{last}) <{', '.join(stored)}>"
        f"{{ {' '.join(lengths + layers)} }}",
        21,
    )


def assert_true_at(proto, lengths):
    model = normalized(proto)
    for length in lengths:
        assert assert_inferred(model, all_values(proto, {"x0": np.ones((1, 1, length), "f")}))
    return {value.name: value for value in values(model.graph)}


@pytest.mark.parametrize(("windows", "shortest"), [(SPEECH, 400), ([(10, 5), (4, 4)], 25)])
def test_a_computed_length_is_that_of_the_convolutions(windows, shortest):
    proto = stack(windows, "{y} = Conv<strides=[{stride}]>({x}, {w})")
    found = assert_true_at(proto, range(shortest, 3 * shortest, 1 + shortest // 10))
    assert contents(found[f"n{len(windows)}"]) == dims_of(found[f"x{len(windows)}"])[2:]


@pytest.mark.parametrize(
    "layer",
    [
        "{y} = Neg({x})",
        '{y} = Conv<strides=[{stride}], auto_pad="SAME_UPPER">({x}, {w})',
        "{y} = Conv<strides=[{stride}], pads=[3,3]>({x}, {w})",
    ],
)
def test_div_rounds_toward_zero_where_a_shorter_input_runs(layer):
    assert_true_at(stack([(10, 4)], layer), range(4, 16))


def test_a_computed_length_may_shape_the_input_of_the_next_convolution():
    layer = (
        "c{y} = Conv<strides=[{stride}]>({x}, {w}) shape{y} = Concat<axis=0>(one, one, {n}) "
        "{y} = Reshape(c{y}, shape{y})"
    )
    found = assert_true_at(stack([(10, 5), (4, 4), (3, 2)], layer), range(65, 130, 7))
    assert contents(found["n3"]) == dims_of(found["cx3"])[2:] == (size("(L - 25) // 40"),)
