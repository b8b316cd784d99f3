"""Names and annotations change no result and no gradient."""

import numpy as np
import onnx
import pytest

import ampc
from ampc.graph.io.save import to_proto
from tests.autodiff.checking import with_gradients
from tests.helpers import parse
from tests.shapes.graphs import Graph, scrambled
from tests.shapes.running import run

RNG = np.random.default_rng(0)


def model(text, **weights):
    proto = parse(text)
    for name, shape in weights.items():
        array = np.random.default_rng(1).normal(size=shape).astype("f")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def nudged(proto, step):
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    weight = next(tensor for tensor in copy.graph.initializer if tensor.name == "w")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) + step, "w"))
    return copy


def slope(proto, feeds, loss):
    """Of the loss, as all entries of ``w`` grow together."""
    up, down = (loss(run(nudged(proto, step), feeds)["y"].astype(float)) for step in (2e-3, -2e-3))
    return (up - down) / 4e-3


def compiled(proto):
    return ampc.decorate(ampc.optim.SGD(0.0), level="O0").minimize(proto, "mse:y")


def assert_gradient(step, proto, feeds):
    labels = RNG.normal(size=run(proto, feeds)["y"].shape).astype("f")
    got = ampc.Trainer(step, device="cpu").gradients(feeds | {"labels": labels})["w"].sum()
    wanted = slope(proto, feeds, lambda y: np.mean((y - labels) ** 2))
    assert got == pytest.approx(wanted, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("seed", range(25))
def test_scrambled_declarations_change_nothing(seed):
    graph = Graph(seed)
    honest, lying = graph.proto(), scrambled(graph.proto(), seed)
    y = run(honest, graph.feeds)["y"]
    simplified = ampc.run_passes(lying, ["simplify"]).model
    np.testing.assert_allclose(run(simplified, graph.feeds, optimize=True)["y"], y, atol=1e-5)
    weights = np.random.default_rng(seed).normal(size=y.shape).astype("f")
    backward = to_proto(with_gradients(lying, ["w"]))
    got = run(backward, graph.feeds | {"w_y": weights}, optimize=True)["d_w"].item()
    wanted = slope(honest, graph.feeds, lambda y: (y * weights).sum())
    assert got == pytest.approx(wanted, rel=0.02, abs=5e-3)


@pytest.mark.parametrize(
    ("text", "weight", "shapes"),
    [
        (
            """g (float[b,1,h,w_] x) => (float[b,1,h,w_] y)
            { c = Conv<pads=[1,1,1,1]>(x, w) y = DepthToSpace<blocksize=2>(c) }""",
            (4, 1, 3, 3),
            {"x": (2, 1, 4, 5)},
        ),
        (
            """g (float[b,s,3] x, float[b,s,3] z) => (float[b,s,3] y) { q = MatMul(z, w)
            k = Transpose<perm=[0,2,1]>(x) a = MatMul(q, k) p = Softmax(a) y = MatMul(p, x) }""",
            (3, 3),
            {"x": (2, 7, 3), "z": (2, 3, 3)},
        ),
        (
            """g (float[b,3] x, float[b,3] z) => (float[b,3] y)
            { t = Tanh(x) h = MatMul(t, w) y = Add(h, z) }""",
            (3, 3),
            {"x": (1, 3), "z": (4, 3)},
        ),
        (
            """g (float[b,1,3] x) => (float[b,3] y) <float[b,1,3] s>
            { h = Mul(x, w) s = Squeeze(h) y = Tanh(s) }""",
            (3,),
            {"x": (4, 1, 3)},
        ),
        (
            "g (float[b,3] x) => (float[1,3] y) <float[1,3] h> { h = MatMul(x, w) y = Tanh(h) }",
            (3, 3),
            {"x": (4, 3)},
        ),
    ],
    ids=[
        "output named like the input",
        "two lengths",
        "one row and many",
        "stale rank",
        "stale batch",
    ],
)
def test_a_step_is_right_whatever_the_names(text, weight, shapes):
    proto = model(text, w=weight)
    feeds = {name: RNG.normal(size=shape).astype("f") for name, shape in shapes.items()}
    assert_gradient(compiled(proto), proto, feeds)


MASKED = """g (int64[batch,seq] ids, int64[batch,seq] mask) => (float[batch,seq] y)
    { e = Gather(w, ids) m = Cast<to=1>(mask) y = Mul(e, m) }"""


def tokens(ids, mask):
    return {"ids": RNG.integers(0, 5, ids), "mask": RNG.integers(1, 3, mask)}


def test_a_saved_step_enforces_the_names_that_it_relies_on(tmp_path):
    proto = model(MASKED, w=(5,))
    compiled(proto).save(tmp_path / "step.onnx")
    assert "NonZero" not in {node.op_type for node in onnx.load(tmp_path / "step.onnx").graph.node}
    assert_gradient(tmp_path / "step.onnx", proto, tokens((2, 3), (2, 3)))
    assert_gradient(tmp_path / "step.onnx", proto, tokens((2, 3), (1, 3)))
    with pytest.raises(ampc.AmpcError, match=r"0 of 'ids' has size 1 and .*'mask' has size 2"):
        assert_gradient(tmp_path / "step.onnx", proto, tokens((1, 3), (2, 3)))


def test_labels_must_be_shaped_like_the_prediction():
    proto = model("g (float[b,3] x) => (float[b,3] y) { y = MatMul(x, w) }", w=(3, 3))
    batch = {"x": np.ones((1, 3), "f"), "labels": np.ones((4, 3), "f")}
    with pytest.raises(ampc.AmpcError, match="axis 0 of 'labels' has size 4, but must have 1"):
        ampc.Trainer(compiled(proto), device="cpu").step(batch)


def test_a_rank_that_is_only_declared_is_checked_when_the_step_runs():
    proto = model(
        """g (float[b,1,3] x) => (float[b,3] y) <float[b,3] s>
        { h = Mul(x, w) s = Squeeze(h) y = LayerNormalization(s, v) }""",
        w=(3,),
        v=(3,),
    )
    step = compiled(proto)
    assert_gradient(step, proto, {"x": RNG.normal(size=(2, 1, 3)).astype("f")})
    batch = {"x": np.ones((1, 1, 3), "f"), "labels": np.ones((1, 3), "f")}
    with pytest.raises(ampc.AmpcError, match="declared_to_have_rank_2"):
        ampc.Trainer(step, device="cpu").gradients(batch)
