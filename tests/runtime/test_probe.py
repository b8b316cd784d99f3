"""Synthetic inputs: the first attempt should be valid, and should look like real data."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ampc.data.synthetic.probe import synthetic_batches
from ampc.graph.io.load import load_model
from ampc.graph.normalize import normalize
from tests.helpers import CASES, case_names, parse


def build(text, **weights):
    model = parse(text)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    return model


def attempts(source):
    model = load_model(source)
    normalize(model)
    return list(synthetic_batches(model))


def runs(source, batches):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    stored = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = ort.InferenceSession(stored, options, ["CPUExecutionProvider"])
    try:
        return all(np.isfinite(out).all() for batch in batches for out in session.run(None, batch))
    except Exception:
        return False


def first_batch(model):
    batches = attempts(model)[0]
    assert runs(model, batches)
    return batches[0]


@pytest.mark.parametrize("name", case_names())
def test_the_first_attempt_runs_on_every_case(name):
    first_batch(CASES / name / "model.onnx")


def test_ids_are_log_uniform_over_their_table():
    text = "g (int64[b, s] ids) => (float[b, s, 2] y) { y = Gather(table, ids) }"
    ids = first_batch(build(text, table=(10_000, 2)))["ids"]
    by_decade = np.histogram(ids + 1, [1, 10, 100, 1000, 10_001])[0]
    np.testing.assert_allclose(by_decade, ids.size / 4, atol=1)


def test_ids_are_followed_through_arithmetic_and_into_subgraphs():
    text = """g (int32[b, s] ids) => (float[] y) <int64 five = {5}, int64 one = {1}> {
        wide = Cast<to = 7>(ids)
        shifted = Sub(wide, five)
        last, y = Loop(one, "", shifted) <body = body (int64 i, bool c, int64[b, s] held)
            => (bool c2, int64[b, s] held2, float[b, s, 2] rows) {
            c2 = Identity(c)
            held2 = Identity(held)
            rows = Gather(table, held)
        }>
    }"""
    ids = first_batch(build(text, table=(4, 2)))["ids"]
    assert (ids.dtype, np.unique(ids).tolist()) == (np.int32, [5, 6, 7, 8])


@pytest.mark.parametrize("dtype", ["int64", "float", "bool"])
def test_masks_have_trailing_padding_but_no_empty_row(dtype):
    text = f"""g ({dtype}[b, s] m) => (float[b, s] y) <float one = {{1}}, float fill = {{-1e9}}> {{
        kept = Cast<to = 1>(m)
        padding = Sub(one, kept)
        y = Mul(padding, fill)
    }}"""
    mask = first_batch(build(text))["m"].astype(float)
    assert np.unique(mask).tolist() == [0, 1]
    assert mask[:, 0].all()
    assert (np.diff(mask) <= 0).all()


@pytest.mark.parametrize(
    ("signature", "body", "weights", "expected"),
    [
        ("[b, k]", "r = Relu(x) y = MatMul(r, w)", {"w": (24, 5)}, (4, 24)),
        ("[?, ?]", "y = Gemm<transB = 1>(x, w)", {"w": (5, 24)}, (4, 24)),
        ("[]", "y = MatMul(x, w)", {"w": (24, 5)}, (4, 24)),
        (
            "[b, c, h, v]",
            "p = Conv<strides = [4, 4], group = 2>(x, k) f = Flatten(p) y = MatMul(f, w)",
            {"k": (6, 2, 4, 4), "w": (6 * 5 * 5, 3)},
            (4, 4, 20, 20),
        ),
        (
            "[b, c, t]",
            "p = Conv<strides = [2], pads = [1, 1]>(x, k) q = Transpose<perm = [0, 2, 1]>(p)"
            "y = Add(q, positions)",
            {"k": (6, 8, 3), "positions": (50, 6)},
            (4, 8, 100),
        ),
    ],
)
def test_weights_imply_sizes(signature, body, weights, expected):
    model = build(f"g (float{signature} x) => (float[] y) {{ {body} }}", **weights)
    assert first_batch(model)["x"].shape == expected


def test_lengths_fit_their_sequence_and_flags_take_both_branches():
    text = """g (float[t, b, 3] x, int32[b] lengths, bool flag) => (float[] y) {
        all = RNN<hidden_size = 2>(x, w, r, "", lengths)
        y = If(flag) <then_branch = a () => (float[] p) { p = Neg(all) },
                      else_branch = b () => (float[] q) { q = Abs(all) }>
    }"""
    model = build(text, w=(1, 2, 3), r=(1, 2, 2))
    batch = first_batch(model)
    assert batch["lengths"].max() == len(batch["x"]) > batch["lengths"].min() > 0
    assert [batch["flag"] for batch in attempts(model)[0]] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[b, 8] x) => (float[] y) { y = Log(x) }",
        """g (float[b, past, 8] cache, float[b, s, 8] x, float[b, total, 8] z) => (float[] y) {
            joined = Concat<axis = 1>(cache, x)
            y = Add(joined, z)
        }""",
        "g (float[a, 8] x, float[8, c] z) => (float[] y) { t = Transpose(z) y = Add(x, t) }",
    ],
)
def test_a_later_attempt_succeeds_where_the_first_cannot(text):
    model = build(text)
    outcomes = [runs(model, batches) for batches in attempts(model)]
    assert not outcomes[0]
    assert any(outcomes)


def test_attempts_are_seeded_distinct_and_independent_of_names():
    text = "g (float[2, 8] NAME) => (float[2, 8] y) { y = Relu(NAME) }"
    one, other = (attempts(build(text.replace("NAME", name))) for name in ("x", "attention_mask"))
    assert len(one) == 3  # normal, uniform and ones
    np.testing.assert_equal([a[0]["x"] for a in one], [a[0]["attention_mask"] for a in other])


def test_an_input_too_large_to_make_gives_no_attempt():
    assert attempts(build("g (float[99999, 99999] x) => (float[] y) { y = Relu(x) }")) == []
