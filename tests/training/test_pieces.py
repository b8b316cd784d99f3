"""Splits and Concats of many pieces: the same values, within a target's limits."""

import numpy as np
import pytest

from ampc import optim
from ampc.graph.io.load import load_model
from ampc.graph.normalize import normalize
from ampc.graph.verify import verify
from ampc.rewrite.pieces import limit_pieces
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from ampc.targets import find_target
from ampc.targets.target import Limits
from tests.helpers import parse
from tests.training.compiling import compile_step, with_weights

UPLOADS = Limits(uneven_split_pieces=3, uneven_concat_pieces=4, even_split_pieces=4)
FAILS = Limits(split_pieces=3)


def shuffling(sizes, shape, axis, given):
    """Splits ``x``, and joins the pieces backwards. ``given`` says how Split learns their sizes."""
    names = [f"p{n}" for n in range(len(sizes))]
    listed, fed = ", ".join(map(str, sizes)), f", int64[{len(sizes)}] s" * (given == "fed")
    split = {
        "stored": f"Split<axis = {axis}>(x, s)",
        "fed": f"Split<axis = {axis}>(x, s)",
        "counted": f"Split<axis = {axis}, num_outputs = {len(sizes)}>(x)",
        "attribute": f"Split<axis = {axis}, split = [{listed}]>(x)",
    }[given]
    stored = f"<int64[{len(sizes)}] s = {{{listed}}}>" * (given == "stored")
    text = f"""g (float[{shape}] x {fed}) => (float[{shape}] y) {stored} {{
        {", ".join(names)} = {split}
        y = Concat<axis = {axis}>({", ".join(reversed(names))})
    }}"""
    model = load_model(parse(text, 11 if given == "attribute" else 21))
    normalize(model)
    return model


@pytest.mark.parametrize("limits", [UPLOADS, FAILS])
@pytest.mark.parametrize("given", ["stored", "fed", "counted", "attribute"])
@pytest.mark.parametrize(("shape", "axis"), [("n", 0), ("2, n", -1), ("2, n, 3", -2)])
def test_a_tree_gives_the_same_values(limits, given, shape, axis):
    random = np.random.default_rng(len(shape))
    for count in (6, 23):
        sizes = random.choice([0, 300, 300, 300, 401], count)
        sizes = np.array([*[300] * (count - 1), 298]) if given == "counted" else sizes
        model = shuffling(sizes, shape, axis, given)
        x = random.standard_normal([int(n) for n in shape.replace("n", str(sum(sizes))).split(",")])
        feeds = {"x": x.astype(np.float32), "s": sizes}
        expected = Runner(model, emulating()).run(feeds)["y"]
        assert limit_pieces(model, limits)
        verify(model)
        assert max(len(node.outputs) for node in model.graph) <= (limits.split_pieces or 4)
        np.testing.assert_array_equal(Runner(model, emulating()).run(feeds)["y"], expected)


def test_a_short_axis_of_many_rows_is_left_alone():
    model = shuffling([1, 2, 3, 4, 5, 6], "batch, 21", 1, "stored")
    assert not limit_pieces(model, find_target("cuda").limits)


def chain(widths):
    body = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(len(widths) - 1))
    last = f"h{len(widths) - 1}"
    model = parse(f"g (float[4, {widths[0]}] h0) => (float[4, {widths[-1]}] {last}) {{ {body} }}")
    shapes = {f"w{n}": (widths[n], widths[n + 1]) for n in range(len(widths) - 1)}
    feeds = {"h0": np.ones((4, widths[0]), "f4"), "labels": np.ones((4, widths[-1]), "f4")}
    return with_weights(model, **shapes), f"mse:{last}", feeds


@pytest.mark.parametrize(
    ("level", "clip"), [("O2", None), ("O1", optim.ClipGradByNorm(1)), ("O0", None)]
)
def test_buckets_upload_nothing(null_device, tmp_path, level, clip):
    model, loss, feeds = chain([*range(8, 18), *[16] * 35])
    compile_step(model, optim.AdamW(grad_clip=clip), loss=loss, level=level).save(tmp_path / "s")
    plan = null_device.plan(tmp_path / "s", feeds)
    assert plan["bytes_to_device"] == 0
    assert clip or plan["ops"]["Split"] + plan["ops"]["Concat"] <= 9


def test_the_gradient_of_a_long_concat_uploads_nothing(null_device, tmp_path):
    lengths = [1200, 600, 300, 150, 75]
    inputs = ", ".join(f"float[batch, {n}, 2] x{n}" for n in lengths)
    model = parse(f"""g ({inputs}) => (float[batch, {sum(lengths)}, 2] y) {{
        {" ".join(f"p{n} = Mul(x{n}, w)" for n in lengths)}
        y = Concat<axis = 1>({", ".join(f"p{n}" for n in lengths)})
    }}""")
    compile_step(with_weights(model, w=(2,)), loss="mse:y").save(tmp_path / "s")
    feeds = {f"x{n}": np.ones((3, n, 2), "f4") for n in lengths}
    feeds["labels"] = np.ones((3, sum(lengths), 2), "f4")
    assert null_device.plan(tmp_path / "s", feeds)["bytes_to_device"] < 100
