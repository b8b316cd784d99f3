"""The judges themselves: each must see what the plain CPU provider hides."""

import numpy as np
import pytest

from tests.conversion.judging import run_independently, run_on_webgpu, worst_error
from tests.helpers import parse

SQUARE = "s = Mul(h, h) r = Div(s, h)"
PLUS_ONE = "s = Add(h, one) r = Sub(s, h)"
BRANCH = """c = Constant<value = bool {1}>() r = If(c) <
    then_branch = t () => (float16[1] a) { s = Mul(h, h) a = Div(s, h) },
    else_branch = e () => (float16[1] b) { b = Identity(h) }>"""


def through(to, nodes):
    text = f"h = Cast<to = {to}>(x) one = Cast<to = {to}>(unit) {nodes} y = Cast<to = 1>(r)"
    return parse(f"g (float[1] x) => (float[1] y) <float[1] unit = {{1}}> {{ {text} }}")


@pytest.mark.parametrize(
    ("to", "nodes", "x", "expected"),
    [
        (10, SQUARE, 300, np.inf),
        (10, SQUARE, 1e-5, 0),
        (10, PLUS_ONE, 2048, 0),
        (10, BRANCH, 300, np.inf),
        (16, SQUARE, 1024, 1024),
        (16, PLUS_ONE, 256, 0),
    ],
)
def test_the_second_emulator_rounds_each_value(to, nodes, x, expected):
    assert run_independently(through(to, nodes), {"x": np.float32([x])})["y"] == expected


@pytest.mark.webgpu
def test_webgpu_overflows():
    assert run_on_webgpu(through(10, SQUARE), {"x": np.float32([300])})["y"] == np.inf


def test_the_worst_output_counts_and_integers_must_match():
    expected = {"a": np.float32([100]), "b": np.float32([1]), "n": np.array([2])}
    assert worst_error(expected | {"b": np.float32([1.5])}, expected) == 0.5
    assert worst_error(expected | {"n": np.array([3])}, expected) == np.inf
    assert worst_error(expected | {"b": np.float32([np.nan])}, expected) == np.inf
