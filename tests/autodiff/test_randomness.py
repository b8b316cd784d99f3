"""Each graph is linear in ``x`` for given draws, so the result at ones is the gradient."""

import numpy as np
import pytest

from ampc.graph.io.save import to_proto
from tests.autodiff.checking import case, session, with_gradients

DROP = "r{0} = Constant<value_float=0.2>() {2} = Dropout({1}, r{0}, train)"
NOISE = "r{0} = RandomUniformLike({1}) {2} = Mul({1}, r{0})"
SHAPE = (4, 32)


def loop(inner, depth, x, y, trips="n"):
    d = depth
    return f"""{y} = Loop({trips}, "", {x}) <
        body = l{d} (int64 i{d}, bool on{d}, float[] h{d}) => (bool go{d}, float[] k{d}) {{
            go{d} = Identity(on{d}) {inner(d + 1, f"h{d}", f"k{d}")} }}>"""


def branch(inner, depth, x, y):
    d, test = depth, f"c{depth} = Cast<to=9>({'i0' if depth else 'n'})"
    return f"""{test} {y} = If(c{d}) <
        then_branch = t{d} () => (float[] a{d}) {{ {inner(d + 1, x, f"a{d}")} }},
        else_branch = e{d} () => (float[] b{d}) {{ b{d} = Add({x}, {x}) }}>"""


def scan(inner, depth, x, y):
    d = depth
    return f"""{y} = Scan({x}) <
        num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
        body = s{d} (float[] e{d}) => (float[] o{d}) {{ {inner(d + 1, f"e{d}", f"o{d}")} }}>"""


def uneven_loop(inner, depth, x, y):
    return loop(inner, depth, x, y, trips="i0")


def nested(draw, layers):
    if not layers:
        return draw.format
    return lambda depth, x, y: layers[0](nested(draw, layers[1:]), depth, x, y)


NESTINGS = [
    (), (branch,), (loop,), (scan,), (loop, branch), (branch, loop), (loop, scan), (scan, loop),
    (loop, uneven_loop),
]  # fmt: skip


@pytest.mark.parametrize("draw", [DROP, NOISE], ids=["dropout", "noise"])
@pytest.mark.parametrize("layers", NESTINGS, ids=lambda fs: "-".join(f.__name__ for f in fs))
def test_both_directions_see_the_same_fresh_draws(draw, layers):
    ones = np.ones(SHAPE, np.float32)
    item = case(nested(draw, layers)(0, "x", "y"), x=ones, n=np.array(3), train=np.array(True))
    opened = session(to_proto(with_gradients(item.proto(dynamic=False), ["x"])))
    first, second = (opened.run(["y", "d_x"], item.feeds() | {"w_y": ones}) for _ in range(2))
    np.testing.assert_allclose(*first, rtol=1e-5)
    np.testing.assert_allclose(*second, rtol=1e-5)
    assert (first[0] != second[0]).any()
