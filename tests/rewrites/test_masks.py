"""A mask's 16-bit fill appears only where the scores are lowered, and only if they allow it."""

import functools

import numpy as np
import onnx
import pytest

import ampc
from tests.conversion import judging
from tests.conversion.judging import normal, run_fp32, run_rounded, with_weights
from tests.helpers import parse, relative_error

convert = functools.partial(judging.convert, without_rewrites=judging.FUSING_ATTENTION)

LEFT_PADDED = np.array([[0, 0, 0, 1, 1, 1], [0] * 6, [1] * 6])
FEEDS = {"x": normal(3, 6, 8), "given": LEFT_PADDED}
FORMS = {
    "added": "f = Cast<to=1>(u) off = Sub(one, f) m = Mul(off, fill) masked = Add(s, m)",
    "selected": "k = Cast<to=9>(u) m = Where(k, zero, fill) masked = Add(s, m)",
    "filled": "k = Cast<to=9>(u) masked = Where(k, s, fill)",
}
FILLS = (-1e9, float(np.finfo(np.float32).min))


def attention(form, fill, scores="s = Identity(raw)", **weights):
    text = f"""g (float[B,6,8] x, int64[B,6] given) => (float[B,6,8] y) {{
        q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(x) raw = MatMul(q, t) {scores}
        u = Unsqueeze(given, axis) {FORMS[form]} p = Softmax(masked) y = MatMul(p, x) }}"""
    return with_weights(parse(text), w=(8, 8), axis=[1], one=1.0, zero=0.0, fill=fill, **weights)


def has_low_fill(model):
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return any(a.size == 1 and a.astype(np.float64).item() == -65504 for a in arrays)


def error_of(source, result):
    return relative_error(run_rounded(result.model, FEEDS), run_fp32(source, FEEDS))


each_mask = pytest.mark.parametrize(("form", "fill"), [(a, b) for a in FORMS for b in FILLS])


@each_mask
def test_a_lowered_mask_gets_the_16_bit_fill(form, fill):
    source = attention(form, fill)
    result = convert(source, probe=False)
    assert result.report.ops["Softmax"] == {"float16": 1}
    assert has_low_fill(result.model)
    assert error_of(source, result) < 1e-2


@each_mask
@pytest.mark.parametrize("gain", [30.0, 1e5])
def test_in_fp32_the_result_is_the_sources(form, fill, gain):
    source = attention(form, fill, "s = Mul(raw, gain)", gain=gain)
    result = convert(source, probe=False, op_lists=ampc.OpLists(fp32_nodes=["*"]))
    assert not has_low_fill(result.model)
    assert error_of(source, result) == 0


@each_mask
def test_scores_near_the_fill_stay_fp32(form, fill):
    source = attention(form, fill, "a = Abs(raw) b = Add(a, one) s = Mul(b, gain)", gain=-3e3)
    result = convert(source, data=FEEDS, headroom=1, tolerance=10)
    assert result.report.ops["Softmax"] == {"float32": 1}
    assert not has_low_fill(result.model)


@pytest.mark.parametrize("first", [-1e4, -1e9, -np.inf])
def test_a_second_mask_does_not_outrank_the_first(first):
    causal = np.triu(np.full((6, 6), first), 1)
    source = attention("added", -1e9, "s = Add(raw, causal)", causal=causal)
    assert error_of(source, convert(source, probe=False)) < 1e-2


def test_a_sum_that_stays_fp32_costs_no_more_than_it_did():
    source = attention("added", -1e9)
    result = convert(source, probe=False, op_lists=ampc.OpLists(fp32_nodes=["*"]))
    assert [n.op_type for n in result.model.graph.node] == [n.op_type for n in source.graph.node]


@pytest.mark.parametrize("fill", FILLS)
def test_a_selection_has_the_gradient_of_the_sum(fill):
    def trained(**options):
        optimizer = ampc.decorate(ampc.optim.SGD(1.0), level="O1")
        step = optimizer.minimize(attention("added", fill), "mse:y", **options)
        trainer = ampc.Trainer(step, device="cpu")
        return [trainer.step({**FEEDS, "labels": FEEDS["x"]}).loss for _ in range(6)]

    losses = trained()
    assert losses[-1] != losses[0]
    np.testing.assert_allclose(losses, trained(without_rewrites=["select-mask"]), rtol=1e-2)


@each_mask
def test_a_mask_that_the_user_pins_keeps_its_fill(form, fill):
    lists = ampc.OpLists(fp32_tensors=["s"])
    result = convert(attention(form, fill), probe=False, op_lists=lists)
    assert result.report.ops["Softmax"] == {"float32": 1}
    assert not has_low_fill(result.model)
