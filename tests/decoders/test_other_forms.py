"""Decoders that are built on attention ops, or that keep a window, each in a few lines."""

import numpy as np
import onnx
import pytest

import ampc
from ampc.data.decoding.feeds import model_batches, next_step
from ampc.data.decoding.roles import find_decoder
from ampc.passes.manager import load_normalized
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from tests.helpers import parse

pytestmark = pytest.mark.filterwarnings("ignore:the result is estimated to cost no less")

WEIGHTS = {"table": (50, 16), "wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "head": (16, 50)}
TOKENS = "int64[n, s] ids"
SCORES = "float[n, s, 50] scores"
IDS = np.array([[3, 4, 5], [6, 7, 8]])


def decoder(inputs, output, cache, body, opset=21):
    """``body`` makes ``mixed``, ``keys`` and ``values`` of ``q``, ``k``, ``v`` and the past."""
    past, present = cache.replace("LENGTH", "p"), cache.replace("LENGTH", "t")
    model = parse(
        f"""g ({inputs}, {past} old_keys, {past} old_values)
            => ({output}, {present} keys, {present} values)
            <int64[1] one = {{1}}, int64[1] end = {{99}}, float open = {{0}}, float shut = {{-1e4}}>
        {{
            {"x = Gather(table, ids)" * ("ids" in inputs)}
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            {body}
            scores = MatMul(mixed, head)
            {"token = ArgMax<axis = -1, keepdims = 0>(scores)" * ("token" in output)}
        }}""",
        opset,
    )
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        array = random.standard_normal(shape, np.float32) / (1 if name == "table" else 4)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def standard(mask):
    body = """mixed, keys, values =
        Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v, m, old_keys, old_values)"""
    return decoder(f"{TOKENS}, {mask}[n, 1, s, t] m", SCORES, "float[n, 2, LENGTH, 8]", body, 23)


def multi_head(lead=TOKENS, output=SCORES):
    body = """mixed, keys, values = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1>(q, k, v, "", m, "", old_keys, old_values)"""
    return decoder(f"{lead}, int32[n, t] m", output, "float[n, 2, LENGTH, 8]", body)


def window():
    body = """
        all_keys = Concat<axis = 1>(old_keys, k) keys = Slice(all_keys, one, end, one)
        all_values = Concat<axis = 1>(old_values, v) values = Slice(all_values, one, end, one)
        turned = Transpose<perm = [0, 2, 1]>(all_keys) raw = MatMul(q, turned)
        rows = Unsqueeze(m, one) bias = Where(rows, open, shut) masked = Add(raw, bias)
        weights = Softmax(masked) mixed = MatMul(weights, all_values)"""
    return decoder("int64[n, 1] ids, bool[n, 4] m", SCORES, "float[n, 3, 16]", body)


def tokens(model, ids=IDS):
    return [p.actual for p in ampc.check(model, model, {"ids": ids}, generate=6).generation.prompts]


def test_one_network_generates_the_same_whatever_its_mask_and_output():
    expected = tokens(multi_head())
    assert expected[0] != expected[1] and len(set(expected[0])) > 1
    assert tokens(standard("bool")) == expected
    assert tokens(standard("float")) == expected
    assert tokens(multi_head(output="int64[n, s] token")) == expected


def test_a_window_fills_from_its_end():
    model = load_normalized(window())
    found, runner, masks = find_decoder(model), Runner(model, emulating()), []
    (feeds,) = model_batches({"ids": IDS[:1, :1]}, model)
    for _ in range(5):
        masks.append(feeds["m"][0].astype(int).tolist())
        assert feeds["old_keys"][0].any(axis=1).tolist() == masks[-1][:3]
        feeds = next_step(found, feeds, runner.run(feeds))
    assert masks == [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]


def test_a_decoder_of_embeddings_takes_steps_but_cannot_generate():
    model, data = multi_head("float[n, s, 16] x"), {"x": np.linspace(-1, 1, 48).reshape(1, 3, 16)}
    result = ampc.convert(model, data=data, low_cache=True)
    assert result.report.passed and result.report.check.coverage.steps == 4
    with pytest.raises(ampc.AmpcError, match="generate needs an input of token ids"):
        ampc.check(model, result.model, data, generate=2)
