"""What makes a Llama-like step lean leaves its gradient as it was."""

from collections import Counter

import pytest

import ampc
from tests.finetuning.bases import compiled, normal, with_arrays
from tests.helpers import parse, relative_error

BLOCK = """g (float[n, 5, 16] x, float[1, 1, 5, 4] angles) => (float[n, 5, 16] y)
    <int64[4] four = {0, 0, 4, 8}, int64[4] two = {0, 0, 2, 8}, int64[3] whole = {0, 0, 32},
     int64[1] start = {0}, int64[1] half = {4}, int64[1] end = {8}, int64[1] last = {-1},
     int64[1] group = {2}, int64[5] twice = {1, 1, 2, 1, 1}, int64[4] heads = {0, 4, -1, 8},
     float scale = {0.35}, float eps = {1e-5}> {
    moved = MatMul(x, first)
    squares = Mul(moved, moved) mean = ReduceMean(squares, last) safe = Add(mean, eps)
    root = Sqrt(safe) unit = Div(moved, root) h = Mul(unit, gain)
    both = Concat<axis=-1>(angles, angles) cos = Cos(both) sin = Sin(both)
    %s
    swapped = Transpose<perm=[0, 1, 3, 2]>(k_all) scaled = Mul(swapped, scale)
    scores = MatMul(q_turned, scaled) weights = Softmax(scores) mixed = MatMul(weights, v_all)
    by_token = Transpose<perm=[0, 2, 1, 3]>(mixed) joined = Reshape(by_token, whole)
    y = MatMul(joined, out)
}"""
SPLIT = "@_p = MatMul(h, @) @_s = Reshape(@_p, %s) @_h = Transpose<perm=[0, 2, 1, 3]>(@_s)"
TURN = """@_a = Slice(@_h, start, half, last) @_b = Slice(@_h, half, end, last) @_n = Neg(@_b)
    @_r = Concat<axis=-1>(@_n, @_a) @_c = Mul(@_h, cos) @_t = Mul(@_r, sin)
    @_turned = Add(@_c, @_t)"""
REPEAT = "@_u = Unsqueeze(@_%s, group) @_e = Expand(@_u, twice) @_all = Reshape(@_e, heads)"


def block():
    parts = {
        "q": [SPLIT % "four", TURN],
        "k": [SPLIT % "two", TURN, REPEAT % "turned"],
        "v": [SPLIT % "two", REPEAT % "h"],
    }
    body = " ".join(text.replace("@", name) for name, texts in parts.items() for text in texts)
    shapes = {"first": (16, 16), "gain": (16,), "q": (16, 32), "k": (16, 16), "v": (16, 16)}
    shapes["out"] = (32, 16)
    arrays = {
        name: normal(*shape, seed=i, spread=0.3) for i, (name, shape) in enumerate(shapes.items())
    }
    return with_arrays(parse(BLOCK % body), arrays)


@pytest.mark.slow
def test_rotations_shared_heads_and_norms_take_few_ops_and_keep_the_gradient():
    x = normal(2, 5, 16)
    x[0, 0], x[0, 1] = 0, x[0, 1] / 1000  # rows in which epsilon decides
    feeds = {"x": x, "angles": normal(1, 1, 5, 4), "labels": normal(2, 5, 16, seed=1)}
    plain = compiled(block(), "mse:y", without_rewrites=["shared-heads", "swapped-product"])
    amp = ampc.decorate(ampc.optim.SGD(0.1), ampc.OpLists(fp32_nodes=["*"]), init_loss_scaling=1)
    lean = amp.minimize(block(), "mse:y", probe=False)
    counts = Counter(node.op_type for node in lean.gradient_graph().graph)
    assert (counts["RotaryEmbedding"], counts["RMSNormalization"]) == (4, 2)
    assert not any(
        len(node.outputs[0].shape or ()) == 5 and node.op_type == "Expand"
        for node in lean.model.graph
    )
    got, expected = (ampc.Trainer(step, "cpu").gradients(feeds) for step in (lean, plain))
    for name in expected:
        assert relative_error(got[name], expected[name]) < 1e-5, name
