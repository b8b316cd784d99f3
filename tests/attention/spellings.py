"""Attention as exporters and people write it, in parts that can be exchanged."""

import re

import numpy as np

from ampc.graph.io.save import to_proto
from ampc.graph.tensors import LOW_TYPES
from ampc.graph.verify import verify
from ampc.passes.manager import load_normalized
from ampc.rewrite.fuse import beyond_the_standard, fuse_kernels
from ampc.rewrite.journal import Journal
from ampc.targets import find_target
from tests.conversion.judging import normal, run_fp32, with_weights
from tests.helpers import parse

PACKED, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
STANDARD = "Attention"
WIDTH, HEADS, SIZE = 32, 4, 8

INPUTS = {
    "x": "float[B,S,32]", "mask": "int64[B,S]", "memory": "float[B,M,32]", "seen": "int64[B,M]",
    "given": "float[B,1,S,S]", "pk": "float[B,2,P,8]", "pv": "float[B,2,P,8]",
    "places": "int64[B,S]", "whole": "int64[B,T]", "other": "int64[C,R]",
}  # fmt: skip
NUMBERS = {
    "zero": 0, "one": 1, "root": 8**0.5, "quarter": 8**-0.25, "least": -3.4028234e38,
    "billion": -1e9, "mild": -1e4, "faint": -5, "inf": -np.inf, "cap": 2, "minus": -1,
}  # fmt: skip
WEIGHTS = {
    **dict.fromkeys(("wq", "wk", "wv", "wo"), (32, 32)), "wk2": (32, 16), "wv2": (32, 16),
    "wk1": (32, 8), "wv1": (32, 8), "wqkv": (32, 96), "wt": (96, 32), "bqkv": normal(96, seed=9),
    **{f"b{name}": normal(32, seed=n) for n, name in enumerate("qkvo")},
    "table": normal(1, 4, 40, 40), "slopes": np.reshape([0.5, 0.25, 2.0, 30.0], (1, 4, 1, 1)),
    "rates": np.array([1, 0.3, 0.1, 0.03]), "triangle": np.tri(40, dtype=bool)[None, None],
    "yes": np.array(True),
    **{name: np.array(number, np.float32) for name, number in NUMBERS.items()},
}  # fmt: skip

SIZES = """nb = Shape<end=1>(x) ns = Shape<start=1, end=2>(x) length = Squeeze(ns)
    columns = Range(#0, length, #1) rows = Unsqueeze(columns, [1]) plane = Concat<axis=0>(ns, ns)"""
KEEP = "flags = Cast<to=9>(mask) keep = Unsqueeze(flags, [1, 2])"
OFF = "wide = Unsqueeze(mask, [1, 2]) on = Cast<to=1>(wide) off = Sub(one, on)"
CAUSAL = "early = LessOrEqual(columns, rows)"


def split(name, source="x", weight=None, has_bias=True):
    """A projection, as ``[B, heads, S, 8]``."""
    bias = f"Add({name}p, b{name})" if has_bias else f"Identity({name}p)"
    return f"""{name}p = MatMul({source}, {weight or f"w{name}"}) {name}b = {bias}
        {name}r = Reshape({name}b, [0, 0, -1, 8]) {name} = Transpose<perm=[0,2,1,3]>({name}r)"""


def repeated(name, source, times=2):
    return f"""{name}u = Unsqueeze({source}, [2]) {name}e = Expand({name}u, [{times}, 1, 1])
        {name}z = Shape<start=2>({source}) {name}s = Concat<axis=0>(nb, [4], {name}z)
        {name} = Reshape({name}e, {name}s)"""


PARTS = {
    "inputs": f"{split('q')} {split('k')} {split('v')}",
    "product": "kt = Transpose<perm=[0,1,3,2]>(k) qk = MatMul(q, kt) s = Div(qk, root)",
    "masking": f"{KEEP} term = Where(keep, zero, least) m = Add(s, term)",
    "softmax": "p = Softmax(m)",
    "weighing": "a = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(a) c = Reshape(t, [0, 0, 32])",
    "output": "o = MatMul(c, wo) y = Add(o, bo)",
}
UNMASKED = "m = Identity(s)"
GUARDED = "raw = Softmax(m) nan = IsNaN(raw) p = Where(nan, zero, raw)"
PADDED_CAUSAL = f"{KEEP} {CAUSAL} both = And(early, keep)"
ANGLES = """at = Cast<to=1>(places) at4 = Unsqueeze(at, [1, 3]) f = Mul(at4, rates)
    angles = Concat<axis=-1>(f, f) cos = Cos(angles) sin = Sin(angles)"""


def turned(name, source):
    return f"""{name}1 = Slice({source}, [0], [4], [3]) {name}2 = Slice({source}, [4], [99], [-1])
        {name}m = Neg({name}2) {name}h = Concat<axis=-1>({name}m, {name}1)
        {name}c = Mul({source}, cos) {name}d = Mul(sin, {name}h) {name} = Add({name}c, {name}d)"""


DECODER = {
    "inputs": f"""{ANGLES} {split("q0", "x", "wq", False)} {split("k0", "x", "wk2", False)}
        {split("v0", "x", "wv2", False)} {turned("q", "q0")} {turned("kn", "k0")}
        nk = Concat<axis=2>(pk, kn) nv = Concat<axis=-2>(pv, v0)
        {repeated("k", "nk")} {repeated("v", "nv")}
        n = Shape<start=2, end=3>(nk) total = Squeeze(n) all = Range(#0, total, #1)
        np = Shape<start=2, end=3>(pk) now = Add(rows, np) early = LessOrEqual(all, now)""",
    "masking": """flags = Cast<to=9>(whole) keep = Unsqueeze(flags, [1, 2]) both = And(early, keep)
        term = Where(both, zero, least) cut = Slice(term, [0], n, [3]) m = Add(s, cut)""",
    "outputs": "float[B,2,T,8] nk, float[B,2,T,8] nv",
}


def model_of(outputs="", opset=21, **parts):
    """``[1, 2]`` as an operand stands for a vector of integers, and ``#1`` for a scalar."""
    body, stored = f"{SIZES} {' '.join((PARTS | parts).values())}", {}

    def constant(found):
        array = np.array(eval(found[2].lstrip("#")), np.int64)
        stored[name := f"ints{len(stored)}"] = array
        return found[1] + name

    body = re.sub(r"(\(|, )(\[[-\d, ]*\]|#-?\d+)", constant, body)
    words = set(re.findall(r"\w+", body))
    inputs = ", ".join(f"{kind} {name}" for name, kind in INPUTS.items() if name in words)
    given = ", ".join(filter(None, ["float[B,S,32] y", outputs]))
    model = parse(f"g ({inputs}) => ({given}) {{ {body} }}", opset)
    return with_weights(model, **stored, **{k: v for k, v in WEIGHTS.items() if k in words})


def feeds_for(model, padding="right", batch=3, length=5, past=3):
    """``padding`` is on the right or the left, in holes, or over a whole row."""

    def mask(width):
        made = np.ones((batch, width), np.int64)
        hidden = {"right": np.s_[2:], "left": np.s_[:-2], "holes": np.s_[1::2], "row": np.s_[:]}
        made[-1, hidden[padding]] = 0
        return made

    x, places = normal(batch, length, WIDTH), np.arange(length) + np.arange(batch)[:, None]
    made = {
        "x": x, "mask": mask(length), "memory": normal(batch, length + 2, WIDTH, seed=2),
        "seen": mask(length + 2), "places": places + past, "whole": mask(past + length),
        "pk": normal(batch, 2, past, SIZE, seed=3), "pv": normal(batch, 2, past, SIZE, seed=4),
        "given": normal(batch, 1, length, length) - 1e9 * (1 - mask(length)[:, None, None]),
        "other": mask(length),
    }  # fmt: skip
    made["given"] = made["given"].astype(np.float32)
    return {value.name: made[value.name] for value in model.graph.input}


def fused(source, target="cuda", without=(), standard_ops=False, may_raise_opset=True):
    """The fp32 model after the fusions, and their journal."""
    model, journal = load_normalized(source), Journal(set(without))
    journal.without.update(beyond_the_standard() if standard_ops else ())
    fuse_kernels(model, find_target(target), LOW_TYPES["float16"], may_raise_opset, journal)
    verify(model)
    return to_proto(model), journal


def ops_of(model):
    return [f"{n.domain}.{n.op_type}".lstrip(".") for n in model.graph.node]


def assert_same(source, model, feeds):
    expected, actual = run_fp32(source, feeds), run_fp32(model, feeds)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        is_defined = np.isfinite(array)
        assert actual[name].shape == array.shape and np.isfinite(actual[name]).all()
        np.testing.assert_allclose(actual[name][is_defined], array[is_defined], 2e-4, 2e-4)
