"""Each spelling of attention is fused and keeps its fp32 result, and each near miss stays."""

import re

import numpy as np
import pytest

from tests.attention.spellings import (
    ANGLES,
    CAUSAL,
    DECODER,
    GUARDED,
    KEEP,
    MULTI_HEAD,
    OFF,
    PACKED,
    PADDED_CAUSAL,
    PARTS,
    STANDARD,
    UNMASKED,
    assert_same,
    feeds_for,
    fused,
    model_of,
    ops_of,
    repeated,
    split,
    turned,
)
from tests.conversion.judging import run_fp32

KT = "kt = Transpose<perm=[0,1,3,2]>(k)"
BY_RANGES = """flags = Cast<to=9>(mask) count = Squeeze(nb) lines = Range(#0, count, #1)
    i = Unsqueeze(lines, [1, 2, 3]) j = Unsqueeze(columns, [0, 1, 2])"""
PAIRS = """grid = Concat<axis=0>(nb, [1, 1], ns) ie = Expand(i, grid) je = Expand(%s, grid)
    iu = Unsqueeze(ie, [-1]) ju = Unsqueeze(je, [-1]) ij = Concat<axis=-1>(iu, ju)
    keep = GatherND(flags, ij) m = Where(keep, s, least)"""
GROUPED = f"""{split("q")} {split("k0", "x", "wk2", False)} {split("v0", "x", "wv2", False)}"""
FLAT = """fs = Concat<axis=0>([-1], ns, [8]) qf = Reshape(q, fs) kf = Reshape(k, fs)
    kt = Transpose<perm=[0,2,1]>(kf) qk = MatMul(qf, kt) s = Div(qk, root)"""
FOUR = "four = Concat<axis=0>(nb, [4], ns, [-1])"
UNFLAT = f"""vf = Reshape(v, fs) af = MatMul(p, vf) {FOUR} a = Reshape(af, four)
    t = Transpose<perm=[0,2,1,3]>(a) c = Reshape(t, [0, 0, 32])"""


def by_head(name):
    return f"{name}r = Reshape({name}b, [0, 0, 4, 8]) {name} = Transpose<perm=[0,2,1,3]>({name}r)"


# Each has the parts that differ, and the op that CUDA gets in fp16.
SPELLINGS = {
    "padding": ({}, PACKED),
    "no mask": ({"masking": UNMASKED}, MULTI_HEAD),
    "scale on both": (
        {"product": f"{KT} qs = Mul(q, quarter) ks = Mul(quarter, kt) s = MatMul(qs, ks)"},
        PACKED,
    ),
    "computed scale": (
        {
            "product": f"""{KT} d = Shape<start=3>(q) df = Cast<to=1>(d) r = Sqrt(df)
                qk = MatMul(q, kt) s = Div(qk, r)"""
        },
        PACKED,
    ),
    "scale after the mask": (
        {"masking": f"{OFF} term = Mul(off, billion) sum = Add(term, s) m = Mul(sum, quarter)"},
        PACKED,
    ),
    "mild mask": ({"masking": f"{OFF} term = Mul(off, mild) m = Add(s, term)"}, PACKED),
    "subtracted mask": (
        {"masking": f"{OFF} big = Neg(least) term = Mul(off, big) m = Sub(s, term)"},
        PACKED,
    ),
    "selection": ({"masking": f"{KEEP} hide = Not(keep) m = Where(hide, billion, s)"}, PACKED),
    "guard": ({"masking": f"{KEEP} m = Where(keep, s, inf)", "softmax": GUARDED}, PACKED),
    "zeroed again": (
        {
            "masking": f"{KEEP} m = Where(keep, s, inf)",
            "softmax": "raw = Softmax(m) p = Where(keep, raw, zero)",
        },
        PACKED,
    ),
    "given mask": ({"masking": "m = Add(s, given)"}, PACKED),
    "mask of other names": (
        {"masking": KEEP.replace("mask", "other") + " m = Where(keep, s, least)"},
        None,
    ),
    "causal and padded": ({"masking": f"{PADDED_CAUSAL} m = Where(both, s, least)"}, PACKED),
    "two masks that overflow": (
        {
            "masking": f"""{CAUSAL} {OFF} first = Where(early, s, least) term = Mul(off, least)
                m = Add(first, term)"""
        },
        MULTI_HEAD,
    ),
    "two masks": (
        {
            "masking": f"""{CAUSAL} {OFF} first = Where(early, s, least) term = Mul(off, least)
                sum = Add(first, term) m = Max(sum, least)"""
        },
        MULTI_HEAD,
    ),
    "position bias": (
        {
            "masking": f"""{KEEP} bias = Slice(table, [0, 0], plane, [2, 3])
                term = Where(keep, bias, least) m = Add(s, term)"""
        },
        PACKED,
    ),
    "growing bias": (
        {
            "masking": f"""{CAUSAL} at = Cast<to=1>(columns) bias = Mul(slopes, at)
                sum = Add(s, bias) m = Where(early, sum, least)"""
        },
        PACKED,
    ),
    "mask by pairs of ranges": ({"masking": f"{BY_RANGES} {PAIRS % 'j'}"}, PACKED),
    "mask by flat ranges": (
        {
            "masking": f"""{BY_RANGES} w = Shape<start=1>(mask) starts = Mul(i, w)
                ij = Add(j, starts) flat = Reshape(flags, [-1]) keep = Gather(flat, ij)
                m = Where(keep, s, least)"""
        },
        PACKED,
    ),
    "mask in reverse": (
        {"masking": f"{BY_RANGES} back = Sub(#-1, j) {PAIRS % 'back'}"},
        PACKED,
    ),
    "maximum taken off": (
        {"softmax": "top = ReduceMax(m, [-1]) low = Sub(m, top) p = Softmax<axis=3>(low)"},
        PACKED,
    ),
    "capped": (
        {"product": f"{KT} qk = MatMul(q, kt) d = Div(qk, root) h = Tanh(d) s = Mul(h, cap)"},
        STANDARD,
    ),
    "einsum": (
        {
            "inputs": re.sub(r"\w = Transpose\S+", "", PARTS["inputs"]),
            "product": 'qk = Einsum<equation="bjhd,bihd->bhij">(kr, qr) s = Div(qk, root)',
            "weighing": 'a = Einsum<equation="bhij,bjhd->bihd">(p, vr) c = Reshape(a, [0, 0, 32])',
        },
        PACKED,
    ),
    "heads in the batch": (
        {
            "product": FLAT,
            "masking": f"""{KEEP} {FOUR.replace("four", "f4")} s4 = Reshape(s, f4)
                m4 = Where(keep, s4, least) back = Shape(s) m = Reshape(m4, back)""",
            "weighing": UNFLAT,
        },
        PACKED,
    ),
    "cross": (
        {
            "inputs": f"{split('q')} {split('k', 'memory')} {split('v', 'memory')}",
            "masking": PARTS["masking"].replace("(mask)", "(seen)"),
        },
        STANDARD,
    ),
    "packed by a Split": (
        {
            "inputs": f"""all = MatMul(x, wqkv) sum = Add(all, bqkv)
                kb, qb, vb = Split<axis=2, num_outputs=3>(sum)
                {by_head("q")} {by_head("k")} {by_head("v")}"""
        },
        PACKED,
    ),
    "packed within each head": (
        {
            "inputs": """flat = Reshape(x, [-1, 32]) all = Gemm<transB=1>(flat, wt, bqkv)
                five = Concat<axis=0>(nb, ns, [4, 3, 8]) r = Reshape(all, five)
                moved = Transpose<perm=[3,0,2,1,4]>(r)
                q = Gather(moved, #0) k = Gather(moved, #1) v = Gather(moved, #-1)""",
            "masking": UNMASKED,
        },
        MULTI_HEAD,
    ),
    "grouped": ({"inputs": f"{GROUPED} {repeated('k', 'k0')} {repeated('v', 'v0')}"}, STANDARD),
    "grouped by broadcasting": (
        {
            "inputs": f"""{GROUPED} five = Concat<axis=0>(nb, [2, 2], ns, [8]) q5 = Reshape(q, five)
                k = Unsqueeze(k0, [2]) v = Unsqueeze(v0, [2])""",
            "product": "kt = Transpose<perm=[0,1,2,4,3]>(k) s = MatMul(q5, kt)",
            "masking": f"{KEEP} keep5 = Unsqueeze(keep, [1]) m = Where(keep5, s, least)",
            "weighing": PARTS["weighing"].replace("0,2,1,3", "0,3,1,2,4"),
        },
        STANDARD,
    ),
    "one head of keys": (
        {"inputs": f"{split('q')} {split('k', 'x', 'wk1', False)} {split('v', 'x', 'wv1', False)}"},
        STANDARD,
    ),
    "one head": (
        {
            "inputs": "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)",
            "product": "kt = Transpose<perm=[0,2,1]>(k) qk = MatMul(q, kt) s = Div(qk, root)",
            "masking": KEEP.replace("1, 2", "1") + " m = Where(keep, s, least)",
            "weighing": "c = MatMul(p, v)",
        },
        MULTI_HEAD,
    ),
    "decoder": (DECODER, STANDARD),
    "the standard's op": (
        {
            "product": "",
            "masking": f"{PADDED_CAUSAL}",
            "softmax": "a = Attention(q, k, v, both)",
            "weighing": PARTS["weighing"].replace("a = MatMul(p, v)", ""),
            "opset": 23,
        },
        PACKED,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_and_keeps_its_meaning(name):
    parts, op = SPELLINGS[name]
    source = model_of(**parts)
    model, _ = fused(source)
    assert "Softmax" not in ops_of(model)
    assert ops_of(model).count("Transpose") == name.startswith("two masks")  # of the rows' flags
    assert op is None or op in ops_of(model)
    assert_same(source, model, feeds_for(source))
    assert_same(source, model, feeds_for(source, "holes", batch=1, length=9, past=0))
    for padding in ("left", "row"):
        outputs = run_fp32(model, feeds_for(source, padding, past=0)).values()
        assert all(np.isfinite(array).all() for array in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("options", [{"standard_ops": True}, {"target": "webgpu"}], ids=str)
def test_each_op_can_keep_even_the_empty_rows(name, options):
    source = model_of(**SPELLINGS[name][0])
    model, _ = fused(source, without=["masked-attention"], **options)
    wanted = STANDARD if "standard_ops" in options else MULTI_HEAD
    assert (wanted in ops_of(model)) != (name in ("capped", "decoder") and wanted == MULTI_HEAD)
    assert "standard_ops" not in options or not any("." in op for op in ops_of(model))
    assert_same(source, model, feeds_for(source, "left", length=7, past=0))
    if name != "mild mask":  # fp32 itself rounds those scores
        assert_same(source, model, feeds_for(source, "row", length=1))


def test_a_mask_is_not_taken_to_hold_only_zeros_and_ones():
    source = model_of(**SPELLINGS["mild mask"][0])
    feeds = feeds_for(source) | {"mask": np.array([[1, 7, 7, 0, 6], [2] * 5, [1, 0, -3, 1, 1]])}
    expected = run_fp32(source, feeds)["y"]
    np.testing.assert_allclose(run_fp32(fused(source)[0], feeds)["y"], expected, atol=2e-2)
    source = model_of(**SPELLINGS["given mask"][0])
    far = np.float32([-70000, -70001, -70002, -1e9, -np.inf]) + np.zeros((3, 1, 5, 1), np.float32)
    feeds = feeds_for(source) | {"given": far}
    expected = run_fp32(source, feeds)["y"]
    np.testing.assert_allclose(run_fp32(fused(source)[0], feeds)["y"], expected, atol=2e-2)


def test_a_mask_may_stretch_the_batch_or_be_stretched():
    source = model_of(**SPELLINGS["mask of other names"][0])
    model, feeds = fused(source)[0], feeds_for(source)
    assert_same(source, model, feeds | {"other": feeds["other"][-1:]})
    assert_same(source, model, feeds | {"x": feeds["x"][:1]})


def test_lengths_that_share_a_name_may_differ():
    source = model_of(**SPELLINGS["cross"][0])
    for value in source.graph.input:
        value.type.tensor_type.shape.dim[1].dim_param = "S"
    assert_same(source, fused(source)[0], feeds_for(source))


ONES = "ones = Expand(yes, plane)"
BANDS = {
    "ranges": (f"{CAUSAL} m = Where(early, s, least)", True),
    "difference": ("d = Sub(columns, rows) late = Greater(d, #0) m = Where(late, inf, s)", True),
    "upper triangle": ("full = Expand(inf, plane) term = Trilu(full, #1) m = Add(s, term)", True),
    "stored": ("part = Slice(triangle, [0, 0], plane, [2, 3]) m = Where(part, s, mild)", True),
    "all true": ("all = GreaterOrEqual(rows, #0) m = Where(all, s, least)", None),
    "one ahead": (f"{ONES} early = Trilu<upper=0>(ones, #1) m = Where(early, s, least)", False),
    "backward": ("late = GreaterOrEqual(columns, rows) m = Where(late, s, least)", False),
    "faint": (f"{CAUSAL} term = Where(early, zero, faint) m = Add(s, term)", False),
    "shifted rows": (
        "e = Add(plane, [1, 0]) on = Slice(triangle, [1, 0], e, [2, 3]) m = Where(on, s, least)",
        False,
    ),
    "window": (
        f"""{CAUSAL} first = Sub(rows, #6) near = Greater(columns, first) both = And(early, near)
            m = Where(both, s, least)""",
        False,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BANDS)
def test_a_mask_becomes_a_flag_only_if_it_is_proved_causal(name):
    masking, is_causal = BANDS[name]
    source = model_of(masking=masking)
    model, _ = fused(source, standard_ops=True)
    (node,) = [node for node in model.graph.node if node.op_type == STANDARD]
    assert any(item.name == "is_causal" for item in node.attribute) == bool(is_causal)
    assert len(node.input) == 3 + (is_causal is False)
    for other in (model, fused(source)[0]):
        assert_same(source, other, feeds_for(source, length=11))


def test_a_causal_mask_counts_the_cache():
    source = model_of(**DECODER | {"masking": "m = Where(early, s, least)"})
    model, _ = fused(source)
    (node,) = [node for node in model.graph.node if node.op_type == STANDARD]
    assert node.input[3:] == ["", "pk", "pv"] and node.output[1:] == ["nk", "nv"]
    for length, past in ((1, 6), (4, 3), (4, 0)):
        assert_same(source, model, feeds_for(source, length=length, past=past))


MISSES = {
    "not over the last axis": {"softmax": "p = Softmax<axis=2>(m)"},
    "'p' is an output": {"outputs": "float[B,4,S,S] p"},
    "'s' is also read by the Relu": {
        "softmax": "p = Softmax(m) r = Relu(s)", "outputs": "float[B,4,S,S] r",
    },
    "goes to the Mul": {"softmax": "raw = Softmax(m) p = Mul(raw, slopes)"},
    "goes to the Where": {"softmax": GUARDED.replace("zero", "one")},
    "goes to the Transpose": {"softmax": "raw = Softmax(m) p = Transpose<perm=[0,1,3,2]>(raw)"},
    "fills in no huge negative": {"masking": f"{KEEP} m = Where(keep, s, faint)"},
    "result of the Mul": {"masking": "m = Mul(s, slopes)"},
    "result of the Div": {"masking": "m = Div(s, minus)"},
    "already masked": {"softmax": "h = Tanh(m) p = Softmax(h)"},
    "heads have 4 features": {"inputs": PARTS["inputs"].replace("-1, 8", "-1, 4")},
}  # fmt: skip


@pytest.mark.parametrize("reason", MISSES)
def test_a_near_miss_stays_and_says_why(reason):
    source = model_of(**MISSES[reason])
    model, journal = fused(source)
    assert "Softmax" in ops_of(model)
    assert any(reason in entry.reason for entry in journal.refusals if entry.rewrite == "attention")
    assert_same(source, model, feeds_for(source))


TILED = "k = Tile(k0, [1, 2, 1, 1]) v = Tile(v0, [1, 2, 1, 1])"
PARTLY = {
    "heads repeated in another order": {"inputs": f"{GROUPED} {TILED}"},
    "only the keys repeated": {
        "inputs": f"{GROUPED} {repeated('k', 'k0')} {split('v')}"
    },
    "heads not moved": {"inputs": f"{split('q')} {split('k')} {FOUR} v = Reshape(x, four)"},
    "heads not moved back": {
        "weighing": "a = MatMul(p, v) like = Shape(x) c = Reshape(a, like)",
    },
    "keys are an output": {"outputs": "float[B,4,S,8] k, float[B,4,S,8] v"},
    "keys are the values": {"inputs": f"{split('q')} {split('k')} v = Identity(k)"},
    "values scaled": {"weighing": "w = Mul(v, cap)" + PARTS["weighing"].replace("p, v", "p, w")},
    "cache read again": DECODER | {
        "softmax": "p = Softmax(m) r = Relu(nk)", "outputs": "float[B,2,T,8] r",
    },
    "cache put last": DECODER | {
        "inputs": DECODER["inputs"].replace("(pk, kn)", "(kn, pk)").replace("(pv, v0)", "(v0, pv)")
    },
    "no output bias": {"masking": UNMASKED, "output": "y = MatMul(c, wo)"},
}  # fmt: skip


@pytest.mark.parametrize("name", PARTLY)
def test_what_only_looks_like_a_layout_or_a_cache_stays_around_the_op(name):
    source = model_of(**PARTLY[name])
    for may_raise_opset in (True, False):  # each has its own op
        model, _ = fused(source, may_raise_opset=may_raise_opset)
        assert "Softmax" not in ops_of(model) or (name.startswith("cache") and not may_raise_opset)
        assert_same(source, model, feeds_for(source))


def rotary(turning, angles=ANGLES):
    inputs = f"{angles} {split('q0', 'x', 'wq', False)} {turning} {split('k')} {split('v')}"
    return model_of(inputs=inputs)


HALVES = ANGLES.replace("angles = Concat<axis=-1>(f, f)", "angles = Identity(f)")
TURN = """uc = Mul(u, cos) ws = Mul(w, sin) us = Mul(u, sin) wc = Mul(w, cos)
    l = Sub(uc, ws) r = Add(us, wc)"""
UNEQUAL = ANGLES.replace("angles = Concat<axis=-1>(f,", "g = Neg(f) angles = Concat<axis=-1>(g,")
BY_HEAD = ANGLES.replace("f = Mul(at4, rates)", "g = Mul(at4, rates) f = Mul(g, slopes)")
EVEN = "u = Slice(q0, [0], [8], [3], [2]) w = Slice(q0, [1], [8], [3], [2])"
STACK = "lu = Unsqueeze(l, [4]) ru = Unsqueeze(r, [4]) lr = Concat<axis=4>(lu, ru)"
ROTATIONS = {
    "half turned": (rotary(turned("q", "q0")), True),
    "by halves": (
        rotary(f"u, w = Split<axis=3, num_outputs=2>(q0) {TURN} q = Concat<axis=3>(l, r)", HALVES),
        True,
    ),
    "interleaved": (rotary(f"{EVEN} {TURN} {STACK} q = Reshape(lr, [0, 0, 0, 8])", HALVES), True),
    "partial": (
        rotary(
            f"u, w, rest = Split<axis=3>(q0, [2, 2, 4]) {TURN} q = Concat<axis=3>(l, r, rest)",
            HALVES.replace("f = Mul(at4, rates)", "two = Slice(rates, [0], [2]) f = Mul(at4, two)"),
        ),
        True,
    ),
    "no sign": (rotary(turned("q", "q0").replace("Neg", "Identity")), False),
    "other angles for each half": (rotary(turned("q", "q0"), UNEQUAL), False),
    "other angles for each head": (rotary(turned("q", "q0"), BY_HEAD), False),
    "pairs not put back": (rotary(f"{EVEN} {TURN} q = Concat<axis=3>(l, r)", HALVES), False),
}  # fmt: skip


@pytest.mark.parametrize("name", ROTATIONS)
@pytest.mark.parametrize("target", ["cuda", "webgpu"])
def test_a_rotation_is_fused_only_if_it_is_one(name, target):
    source, is_rotation = ROTATIONS[name]
    model, _ = fused(source, target)
    assert any(op.endswith("RotaryEmbedding") for op in ops_of(model)) == is_rotation
    feeds = feeds_for(source)
    assert_same(source, model, feeds)
    if is_rotation:
        assert_same(source, model, feeds | {"places": feeds["places"][:1]})


def test_an_exporters_own_ops_lose_their_transposes_and_repeated_keys():
    tables = f"{HALVES} c3 = Squeeze(cos, [1]) s3 = Squeeze(sin, [1])"
    inputs = f"""{tables} {split("q0", "x", "wq", False)} {split("k0", "x", "wk2", False)}
        {split("v0", "x", "wv2", False)} q = RotaryEmbedding(q0, c3, s3)
        kn = RotaryEmbedding<interleaved=1>(k0, c3, s3) nk = Concat<axis=2>(pk, kn)
        nv = Concat<axis=2>(pv, v0) {repeated("k", "nk")} {repeated("v", "nv")}"""
    parts = {"inputs": inputs, "masking": "", "softmax": "a = Attention(q, k, v)"}
    source = model_of(DECODER["outputs"], **SPELLINGS["the standard's op"][0] | parts)
    model, _ = fused(source)
    assert not {"Transpose", "Expand"} & set(ops_of(model))
    assert_same(source, model, feeds_for(source))


def test_the_layers_around_it_lose_launches():
    def applied(**parts):
        return {entry.rewrite for entry in fused(model_of(**parts))[1].applied}

    assert "value-bias-into-output" in applied(masking=UNMASKED)
    assert "value-bias-into-output" not in applied(**PARTLY["no output bias"])
    assert "packed-projections" in applied(**DECODER)
    assert "packed-projections" not in applied(**SPELLINGS["grouped"][0])
    for name in ("mask by pairs of ranges", "mask by flat ranges", "mask in reverse"):
        assert ("mask-by-ranges" in applied(**SPELLINGS[name][0])) == ("ranges" in name)
