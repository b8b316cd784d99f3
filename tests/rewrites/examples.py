"""For each rewrite, graphs that it must change, and near misses that it must leave alone."""

from dataclasses import dataclass

from ampc.graph import marks
from ampc.graph.query import nodes
from ampc.graph.tensors import LOW_TYPES
from ampc.rewrite.fusions.masks import select_masks


@dataclass
class Example:
    hits: list
    misses: list
    prepare: object = None
    tolerance: float = 2e-5


def as_backward(model):
    nodes(model.graph)[-1].meta[marks.ROLE] = marks.Role.BACKWARD


def all_as_backward(model):
    for node in model.graph:
        node.meta[marks.ROLE] = marks.Role.BACKWARD


def as_sums_of_gradients(model):
    for node in model.graph:
        node.meta[marks.SUMS_GRADIENTS] = True


def on_logits(model):
    for node in model.graph:
        node.meta[marks.ON_LOGITS] = True


def selecting(model):
    select_masks(model, LOW_TYPES["float16"])


def with_trained_weights(model):
    model.meta[marks.PARAMETERS] = ("w", "g")


LAYERS = """to = Constant<value_ints=[0, 0, 2, 2]>() %s
    a = Reshape(q, to) b = Reshape(key, to) cut = Reshape(v, to) d = Transpose<perm=[0,2,1,3]>(a)
    e = Transpose<perm=[0,2,3,1]>(b) f = Transpose<perm=[0,2,1,3]>(cut) s = MatMul(d, e)
    y = MatMul(s, f)"""
CUT = """n = Neg(z) r = Sin(z) all = Concat<axis=2>(z, n, r)
    q, %s, v = Split<axis=2, num_outputs=3>(all)"""
JOINED = """flat = Constant<value_ints=[0, 0, -1]>() t = Transpose<perm=[0,1,3,2]>(image)
    r = Sin(image) p = MatMul(t, r) h = %s a = Transpose<perm=[0,3,1,2]>(h)
    n = MatMul(t, image) b = Transpose<perm=[0,2,1,3]>(n)
    cut = Reshape(a, flat) d = Reshape(b, flat) y = Concat<axis=2>(cut, d)"""
SWAPPED = """t = Transpose<perm=[0,1,3,2]>(image) to = Constant<value_ints=[4, %s]>()
    r = Reshape(t, to) h = Div(r, two) y = Transpose<perm=[0,2,1]>(h)"""
REPEATED = """at = Constant<value_ints=[%d]>() u = Unsqueeze(image, at)
    times = Constant<value_ints=[%s, 1, 1]>() e = Expand(u, times)
    to = Constant<value_ints=[2, 4, 4, 6]>() r = Reshape(e, to) %s
    other = Neg(image) q = Concat<axis=1>(image, other) y = MatMul(q, h)"""
BYTES = "q, step, at = DynamicQuantizeLinear(z) v, unit, shift = DynamicQuantizeLinear(w)"
GROUPED = """h = Concat<axis=2>(z, z) q = Concat<axis=2>(h, h) n = Constant<value=int32 {5}>()
    ends = Constant<value=int32[3] {4, 4, 4}>() y, keys, values %s =
    com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1 %s>(q, h, h, "", "", ends, n)"""
CENTER = "m = ReduceMean(x, last) d = Sub(x, m)"
SPREAD = "v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e)"
RMS = f"q = Pow(x, two) {SPREAD}"
ERF = "a = Div(x, root) e = Erf(a) p = Add(e, one) q = Mul(x, p)"
OFF = "f = Cast<to=1>(given) off = Sub(one, f)"
KEEP = "keep = Cast<to=9>(given)"
TABLE = "blank = ConstantOfShape<value=float[1] {%s}>(fours) row = Mul(g, w) part = Gather(row, a0)"
SCATTER = 's = ScatterElements<reduction="%s">(blank, places, part) y = Add(w, s)'
POOL = "m, i = MaxPool<kernel_shape=[2,2], %s>(image) f = Cast<to=1>(i) y = Add(m, f)"
UPSAMPLED = (
    "taps = Constant<value=float[2,1,2,2] {1,2,3,4,5,6,7,8}>() y = ConvTranspose<%s>(image, taps)"
)
STACKED = "few = Constant<value_ints=[%s]>() many = Constant<value_ints=[%s]>()"
WEIGHED = "r = ReduceMax(w, last) a = Mul(w, r) thin = Gather<axis=1>(w, a01)"
GUARD = "p = Softmax(a) n = IsNaN(p) k2 = Where(n, zero, p) y = Relu(k2)"
NOISE = "n = RandomUniformLike%s(x) t = GreaterOrEqual(n, zero) y = Where(t, x, one)"


def masked(fill, scores="x", end="y = Softmax(a)"):
    return f"{OFF} m = Mul(off, {fill}) a = Add({scores}, m) {end}"


# fmt: off
MATRIX = "u = Constant<value=float[4,4] {1, 2, -1, 0, 3, 1, 0, 2, -2, 1, 1, 1, 0, 0.5, 2, -1}>()"
ROWS = "s = Shape(z) f = Flatten<axis=2>(z) p = Gemm(f, w, g) b = Reshape(p, s)"
SUM = "p = MatMul(z, w) b = Add(g, p) t = Add(z, b)"
PLANES = "hw = Constant<value_ints=[%s]>() m = ReduceMean(image, hw) d = Sub(image, m)"
PLANES += " q = Mul(d, d) v = ReduceMean(q, hw) e = Add(v, eps) r = Sqrt(e)"


POSITIONS = """p = Constant<value=int64[1,4] {%s}>() t = Constant<value=float[4,1] {5, 6, 7, 8}>()
    n = Shape<end=1>(x) s = Slice(p, a0, n, %s) y = Gather(t, s)"""


def skip_norm(norm, sum_is_read):
    """Without a bias, a LayerNorm whose sum has no other reader is left to the runtime."""
    end = f"n = {norm} y = Mul(n, t)" if sum_is_read else f"y = {norm}"
    plain = [f"a = Exp(z) t = Add(z, a) {end}"]
    is_left = "Layer" in norm and "Simplified" not in norm and not sum_is_read
    return Example(
        [f"{SUM} {end}", f"{ROWS} t = Add(b, z) {end}", *([] if is_left else plain),
         f"a = ReduceMean(z, a0) t = Add(a, z) {end}"],
        [f"a = ReduceMean(z, last) t = Add(z, a) {end}",
         f"b = Add(x, g) t = Add(x, b) {end}",
         f"{SUM} {end}".replace("t = Add", "t = Sub"),
         *(plain if is_left else [])],
        tolerance=1e-4)  # fmt: skip


def bias_gelu(form, other):
    return Example(
        [f'p = MatMul(z, w) b = Add(g, p) y = Gelu<approximate="{form}">(b)',
         f'{ROWS} y = Gelu<approximate="{form}">(b)',
         f'b = Gemm<transB=1>(x, w, g) y = Gelu<approximate="{form}">(b)'],
        [f'b = Add(z, g) y = Gelu<approximate="{other}">(b)',
         f'b = Add(z, one) y = Gelu<approximate="{form}">(b)',
         f'a = ReduceMean(z, last) b = Add(a, g) y = Gelu<approximate="{form}">(b)',
         f'b = Gemm<beta=2.0>(x, w, g) y = Gelu<approximate="{form}">(b)',
         f'p = Gemm(x, w, g) b = Reshape(p, pairs) y = Gelu<approximate="{form}">(b)',
         f'b = Add(z, g) a = Gelu<approximate="{form}">(b) y = Add(a, b)'])  # fmt: skip


EXAMPLES = {
    "bias-into-gelu": bias_gelu("none", "tanh"),
    "bias-into-fast-gelu": bias_gelu("tanh", "none"),
    "residual-layer-norm": skip_norm("LayerNormalization<epsilon=0.01>(t, g, g)", False),
    "residual-layer-norm-and-sum": skip_norm("LayerNormalization(t, g)", True),
    "residual-rms-norm": skip_norm("SimplifiedLayerNormalization<epsilon=0.01>(t, g)", False),
    "residual-rms-norm-and-sum": skip_norm("SimplifiedLayerNormalization(t, g)", True),
    "slice-of-table": Example(
        [POSITIONS % ("0, 1, 2, 3", "last")],
        [POSITIONS % ("0, 1, 3, 2", "last"), POSITIONS % ("0, 1, 2, 3", "a0")]),
    "scale-into-weight": Example(
        [f"{MATRIX} p = MatMul(z, u) b = Add(p, g) y = Mul(g, b)",
         f"{MATRIX} p = MatMul(z, u) y = Div(p, g)",
         f"{MATRIX} b = Gemm<alpha=2.0, beta=0.5>(x, u, g) y = Mul(b, half)"],
        [f"{MATRIX} p = MatMul(z, u) y = Mul(p, half)",
         f"{MATRIX} p = MatMul(z, u) y = Div(g, p)",
         f"{MATRIX} p = MatMul(w, u) y = Mul(p, u)",
         f"{MATRIX} b = Gemm<transB=1>(x, u, g) y = Mul(b, g)",
         f"{MATRIX} p = MatMul(x, u) b = Add(p, g) y = Mul(b, huge)",
         f"{MATRIX} p = MatMul(x, u) b = Add(p, g) y = Mul(b, eps)",
         f"{MATRIX} p = MatMul(x, u) a = Mul(p, g) y = MatMul(a, u)",
         "p = MatMul(z, w) y = Mul(p, g)"]),
    "instance-norm-op": Example(
        [f"{PLANES % '2, 3'} y = Div(d, r)",
         f"{PLANES % '-1, -2'} n = Div(d, r) c2 = Constant<value=float[2,1,1] {{2, -3}}>()"
         " s = Mul(n, c2) y = Add(s, c2)",
         f"{PLANES % '2, 3'} n = Div(d, r) y = Mul(n, two)"],
        [f"{PLANES % '3'} y = Div(d, r)", f"{PLANES % '0, 2, 3'} y = Div(d, r)",
         f"{PLANES % '1, 2, 3'} y = Div(d, r)"]),
    "layer-norm": Example(
        [f"{CENTER} q = Pow(d, two) {SPREAD} n = Div(d, r) s = Mul(n, g) y = Add(g, s)",
         f"{CENTER} again = Sub(x, m) q = Mul(d, d) {SPREAD} y = Div(again, r)",
         f"{CENTER} same = Cast<to=1>(d) q = Pow(same, two) {SPREAD} y = Div(d, r)",
         f"{CENTER} q = Pow(d, two) {SPREAD} n = Div(d, r) y = Mul(n, n)"],
        [f"{CENTER} q = Pow(d, two) {SPREAD} n = Div(d, r) y = Mul(n, d)",
         f"{CENTER} q = Pow(d, two) {SPREAD} y = Div(x, r)",
         f"{CENTER} q = Pow(d, two) {SPREAD} y = Div(r, d)",
         f"m = ReduceMean(x, a0) d = Sub(x, m) q = Pow(d, two) {SPREAD} y = Div(d, r)",
         f"m = ReduceMean(x, last) d = Sub(m, x) q = Pow(d, two) {SPREAD} y = Div(d, r)"]),
    "rms-norm": Example(
        [f"{RMS} i = Reciprocal(r) n = Mul(i, x) same = Cast<to=1>(n) y = Mul(g, same)",
         f"{RMS} i = Div(one, r) n = Mul(x, i) y = Mul(n, x)"],
        [f"a = Abs(x) q = Pow(a, a) {SPREAD} y = Div(a, r)",
         f"{RMS} i = Div(two, r) y = Mul(x, i)",
         f"{RMS} n = Div(x, r) y = Add(n, v)",
         "q = Pow(x, two) v = ReduceMean(q, last) e = Add(v, deep) r = Sqrt(e) y = Div(x, r)",
         "q = Mul(w, w) v = ReduceMean<keepdims=0>(q, last) e = Add(v, eps) r = Sqrt(e)"
         " y = Div(w, r)"]),
    "gelu": Example(
        [f"{ERF} y = Mul(q, half)",
         f"{ERF} same = Cast<to=1>(q) y = Div(same, two)",
         "p = Pow(x, three) a = Mul(p, c) s = Add(x, a) i = Mul(s, k) t = Tanh(i) u = Add(t, one)"
         " h = Mul(x, half) y = Mul(h, u)"],
        [f"{ERF} y = Mul(q, k)",
         f"{ERF} h = Mul(q, half) y = Add(h, e)",
         "a = Div(x, root) e = Erf(a) p = Add(e, one) q = Mul(g, p) y = Mul(q, half)"]),
    "select-mask": Example(
        [masked("least"), masked("billion"),
         f"s = Mul(x, loud) {masked('billion', 's')}",
         f"s = Mul(x, huge) {masked('least', 's')}",
         f"s = Add(x, causal) {masked('billion', 's')}",
         f"{KEEP} s = Where(keep, x, least) {masked('least', 's')}",
         f"{KEEP} m = Where(keep, zero, billion) a = Add(m, x) y = Softmax(a)"],
        [masked("mild"), masked("billion", end="y = Tanh(a)"),
         masked("billion", end="p = Softmax(a) y = Add(p, a)"),
         "m = Mul(x, billion) a = Add(x, m) y = Softmax(a)"]),
    "shift-mask": Example(
        [masked("mild")], [masked("billion"), masked("mild", end="y = Softmax<axis=0>(a)")],
        tolerance=1e-3),  # beside 10,000, the source's own steps are that large
    "mark-fill": Example(
        [f"{KEEP} s = Mul(x, huge) a = Where(keep, s, billion) y = Softmax(a)",
         f"{KEEP} a = Where(keep, least, x) y = Softmax(a)"],
        [f"{KEEP} a = Where(keep, x, mild) y = Softmax(a)", f"{KEEP} y = Where(keep, x, least)"]),
    "unselect-mask": Example([masked("billion")], [masked("least")], selecting),
    "cast-of-widened": Example(
        ["h = Cast<to=10>(x) a = Cast<to=1>(h) b = Cast<to=11>(a) y = Cast<to=1>(b)"],
        ["h = Cast<to=11>(x) a = Cast<to=1>(h) b = Cast<to=11>(a) y = Cast<to=1>(b)"]),
    "idle-cast": Example(
        ["a = Cast<to=1>(x) y = Relu(a)", "y = Cast<to=1>(x)"],
        ["a = Cast<to=11>(x) y = Cast<to=1>(a)"]),
    "repeated-cast": Example(
        ["a = Cast<to=11>(x) b = Cast<to=11>(x) s = Add(a, b) y = Cast<to=1>(s)"],
        ["a = Cast<to=11>(x) b = Cast<to=11>(g) s = Add(a, b) y = Cast<to=1>(s)"]),
    "copy": Example(
        ["a = Identity(x) y = Relu(a)"], ["y = Identity(x)", "a = Cast<to=1>(x) y = Relu(a)"]),
    "lone-operand": Example(["a = Max(x) y = Relu(a)"], ["a = Max(x, g) y = Relu(a)"]),
    "neutral-operand": Example(
        ["a = Mul(one, x) b = Sub(a, zero) y = Relu(b)"],
        ["a = Sub(zero, x) y = Relu(a)", "a = Div(one, x) y = Relu(a)"]),
    "double-negation": Example(["a = Neg(x) b = Neg(a) y = Add(a, b)"], ["a = Abs(x) y = Neg(a)"]),
    "narrow-indices": Example(
        ["n = Cast<to=6>(given) i = Cast<to=7>(n) v = Reshape(i, pairs)"
         " u = Reshape(x, pairs) y = ScatterElements<axis=1>(u, v, u)"],
        ["s = Shape(x) v = Reshape(given, s) y = ScatterElements<axis=1>(x, v, x)"]),
    "scatter-into-sum": Example(
        [f"{TABLE % 0} {SCATTER % 'add'}"],
        [f"{TABLE % 1} {SCATTER % 'add'}", f"{TABLE % 0} {SCATTER % 'mul'}"]),
    "late-expand": Example(
        ["e = Expand(g, fours) y = Sub(w, e)", "e = Expand(g, fours) y = Div(e, w)"],
        ["e = Expand(g, fours) y = Mul(e, g)"]),
    "unchanged-shape": Example(
        ["a = Reshape(w, fours) y = Relu(a)"], ["a = Reshape(w, pairs) y = Relu(a)"]),
    "no-padding": Example(["a = Pad(x, no_pads) y = Relu(a)"], ["a = Pad(x, pads) y = Relu(a)"]),
    "view-of-view": Example(
        ["a = Flatten(z) y = Reshape(a, pairs)"], ["a = Transpose(z) y = Reshape(a, pairs)"]),
    "computed-target": Example(
        ["s = Shape<end=2>(z) t = Concat<axis=0>(s, halves) y = Reshape(z, t)"],
        ["s = Shape(z) t = Transpose<perm=[1,0,2]>(z) y = Reshape(t, s)"]),
    "scale-after-view": Example(
        ["a = Div(z, two) b = Reshape(a, pairs) y = MatMul(b, square)"],
        ["a = Div(two, z) b = Reshape(a, pairs) y = MatMul(b, square)",
         "a = Mul(z, g) b = Reshape(a, pairs) y = MatMul(b, square)"]),
    "swap-after-view": Example(
        [f"{STACKED % ('8, 2, 6', '2, 4, 6, 2')} t = Transpose<perm=[0,2,1,3]>(image)"
         " v = Reshape(t, few) s = Transpose<perm=[0,2,1]>(v) y = Reshape(s, many)",
         f"{STACKED % ('4, 4, 6', '2, 2, 6, 4')} v = Reshape(image, few)"
         " s = Transpose<perm=[0,2,1]>(v) r = Reshape(s, many) y = Transpose<perm=[1,0,2,3]>(r)"],
        ["s = Transpose<perm=[0,1,3,2]>(image) r = Reshape(s, pairs) y = Transpose(r)",
         "s = Transpose<perm=[1,0,2]>(z) a = Shape(s) r = Reshape(s, a) y = Exp(r)"]),
    "scale-into-product": Example(
        ["p = Gemm<alpha=3.0>(x, w) y = Mul(half, p)",
         "p = Gemm<transB=1>(x, w) r = Reshape(p, pairs) y = Mul(r, two)",
         "p = MatMul(z, w) r = Reshape(p, pairs) y = Mul(r, two)"],
        ["p = Gemm(x, w, g) y = Mul(p, two)", "p = Gemm(x, w) y = Mul(p, huge)",
         "p = Gemm(x, w) y = Mul(p, g)", "p = MatMul(z, w) y = Mul(p, two)"], all_as_backward),
    "weigh-narrow-side": Example(
        [f"{WEIGHED} y = Gemm(a, thin)", f"{WEIGHED} t = Transpose(thin) y = Gemm<transB=1>(t, a)",
         f"{WEIGHED} y = Gemm<transA=1>(a, thin)", f"{WEIGHED} y = Gemm<transA=1>(thin, a)",
         f"{WEIGHED} t = Transpose(thin) y = Gemm<transA=1, transB=1>(a, t)",
         f"{WEIGHED} t = Transpose(thin) y = Gemm<alpha=2.0>(t, a)"],
        [f"{WEIGHED} y = Gemm(a, w)", f"{WEIGHED} p = Gemm(a, thin) s = Exp(a) y = MatMul(s, p)",
         f"{WEIGHED} y = Gemm(a, thin, pair)"], on_logits),
    "idle-guard": Example(
        [f"a = MatMul(x, w) {GUARD}", f"s = MatMul(x, w) {masked('least', 's', GUARD)}"],
        [f"a = Log(x) {GUARD}", f"s = Log(x) a = Mul(s, two) {GUARD}",
         f"a = MatMul(x, w) {GUARD}".replace("zero", "one")], selecting),
    "one-sum": Example(
        ["e = Exp(x) n = Neg(x) a = Add(x, e) y = Add(n, a)"],
        ["e = Exp(x) a = Add(x, g) y = Add(e, a)", "a = Sum(x, x, x, x) y = Add(a, x)"],
        as_sums_of_gradients),
    "sum": Example(["y = Sum(x, g, one)", "y = Sum(x)"], ["y = Add(x, g)"]),
    "transpose-of-transpose": Example(
        ["a = Transpose<perm=[1,2,0]>(z) y = Transpose<perm=[1,0,2]>(a)"],
        ["a = Transpose(z) b = Softmax(a) y = Transpose(b)"]),
    "idle-transpose": Example(
        ["a = Unsqueeze(x, a0) y = Transpose<perm=[1,0,2]>(a)"],
        ["a = Unsqueeze(x, a0) y = Transpose<perm=[2,0,1]>(a)"]),
    "transposed-product": Example(
        ["a = Gemm<transB=1, alpha=2.0>(x, w) y = Transpose(a)"],
        ["a = Gemm(x, w, g) y = Transpose(a)", "a = Gemm(x, w) y = Transpose<perm=[0,1]>(a)"]),
    "transposed-factor": Example(
        ["a = Transpose(w) y = MatMul(a, a)", "a = Transpose(x) y = Gemm<transA=1>(a, w, g)"],
        ["a = Transpose(w) y = MatMul(z, a)", "a = Transpose(w) y = Gemm(w, w, a)"]),
    "sum-by-product": Example(
        ["p = MatMul(z, w) y = ReduceSum<keepdims=0>(p, a01)",
         "p = MatMul(z, w) y = ReduceSum(p, a0)"],
        ["p = MatMul(z, w) y = ReduceSum(p, last)", "y = ReduceSum(z, a0)"], as_backward),
    "vector-as-column": Example(
        ["y = MatMul(z, g)", "a = Transpose(w) y = MatMul(a, g)"],
        ["y = MatMul(g, w)", "y = MatMul(g, g)"]),
    "hide-batch-transpose": Example(
        ["a = Transpose<perm=[1,0,2]>(z) y = MatMul(a, w)",
         "a = Transpose<perm=[1,2,0]>(z) b = Mul(a, two) y = MatMul(w, b)"],
        ["y = Transpose<perm=[1,0,2]>(z)", "a = Transpose<perm=[0,2,1]>(z) y = MatMul(w, a)"]),
    "scalar-as-vector": Example(
        ["a = ReduceMax<keepdims=0>(x) y = Tanh(a)",
         'a = ReduceMax<keepdims=0>(x) y = Gelu<approximate="tanh">(a)'], ["y = Tanh(x)"]),
    "read-dropout-mask": Example(
        ["y = Dropout(x, zero, on)", "y, m = Dropout(x, zero, on)"],
        ["y = Dropout(x, half)", "a, m = Dropout(x, zero, on) y = Where(m, a, x)"]),
    "split-tree": Example(
        ["a, b, d, e = Split<axis=1, num_outputs=4>(x) y = Concat<axis=1>(e, b, d, a)"],
        ["a, b = Split<axis=1, num_outputs=2>(x) y = Sub(a, b)"]),
    "concat-tree": Example(["y = Concat<axis=0>(x, w, x, w)"], ["y = Concat<axis=0>(x, w)"]),
    "longer-tail": Example(
        ["y = Pad(x, pads)", "y = Gather<axis=1>(z, a01)"], ['y = Pad<mode="edge">(x, pads)']),
    "fold-sizes": Example(
        ["s = Shape(w) y = Expand(one, s)"], ["s = NonZero(x) y = Cast<to=1>(s)"]),
    "share-subexpression": Example(
        ["a = Mul(x, g) b = Mul(g, x) y = Add(a, b)"],
        ["a = Sub(x, g) b = Sub(g, x) y = Mul(a, b)",
         "a = Sum(x, x, g) b = Sum(x, g, g) y = Mul(a, b)"]),
    "elu": Example(["y = Elu<alpha=0.7>(x)", "y = Selu(x)"], ["y = Celu(x)"]),
    "thresholded-relu": Example(["y = ThresholdedRelu<alpha=0.2>(x)"], ["y = Relu(x)"]),
    "mish": Example(["y = Mish(x)"], ["y = Softplus(x)"]),
    "runtime-gelu": Example(
        ["y = com.microsoft.BiasGelu(x, g)", "y = com.microsoft.FastGelu(x)"], ["y = Gelu(x)"]),
    "quick-gelu": Example(["y = com.microsoft.QuickGelu<alpha=1.3>(x)"], ["y = Gelu(x)"]),
    "shared-heads": Example(
        [REPEATED % (2, "1, 1, 2", "t = Transpose<perm=[0,1,3,2]>(r) h = Mul(t, half)")],
        [REPEATED % (1, "1, 2, 1", "h = Transpose<perm=[0,1,3,2]>(r)")]),
    "pack-layers": Example(
        [LAYERS % "q = MatMul(z, w) key = MatMul(z, w) v = MatMul(z, w)",
         LAYERS % "t = Transpose(w) h = MatMul(z, t) q = Add(h, g) i = MatMul(z, t)"
                  " key = Add(g, i) j = MatMul(z, t) v = Add(j, g)"],
        [LAYERS % "q = MatMul(z, w) key = MatMul(z, w) n = Neg(w) v = MatMul(z, n)",
         LAYERS % "q = MatMul(z, w) key = MatMul(z, w) j = MatMul(z, w) v = Add(j, g)"],
        with_trained_weights),
    "split-after-heads": Example([LAYERS % (CUT % "key")],
                                 [LAYERS % (CUT % "u" + " key = Neg(u)")]),
    "concat-before-heads": Example([JOINED % "Mul(p, half)"], [JOINED % "Neg(p)"]),
    "swap-of-swap": Example([SWAPPED % "6, 4"], [SWAPPED % "4, 6"]),
    "swapped-product": Example(
        ["a = Transpose<perm=[0,2,1]>(z) b = Exp(z) p = MatMul(a, b)"
         " y = Transpose<perm=[0,2,1]>(p)"],
        ["a = Transpose<perm=[0,2,1]>(z) p = MatMul(a, z) y = Transpose<perm=[1,0,2]>(p)"]),
    "packed-attention": Example(
        ["p = Concat<axis=1>(w, w, w) q = Concat<axis=0>(g, g, g)"
         " y = com.microsoft.Attention<num_heads=2, unidirectional=1>(z, p, q)"],
        ["y = Softmax(z)"]),
    "multi-head-attention": Example(
        ["y = com.microsoft.MultiHeadAttention<num_heads=2>(z, z, z)"],
        ["y = Softmax(z)"]),
    "grouped-attention": Example([GROUPED % ("", "")], [GROUPED % (", scores", ", qk_output=1")]),
    "runtime-rotary": Example(
        ["t = Constant<value_ints=[8, 2]>() table = Reshape(w, t)"
         " y = com.microsoft.RotaryEmbedding(z, a0, table, table)"],
        ["y = Cos(image)"]),
    "embed-layer-norm": Example(
        ["ids = Cast<to=6>(given)"
         ' y, n = com.microsoft.EmbedLayerNormalization(ids, "", w, w, "", g, g)'],
        ["y = Gather(w, given)"]),
    "integer-product": Example(
        [f"{BYTES} p = MatMulInteger(q, v, at, shift) f = Cast<to=1>(p) s = Mul(step, unit)"
         " y = Mul(f, s)"],
        [f"{BYTES} p = MatMulInteger(q, v, at, shift) f = Cast<to=1>(p) s = Mul(half, unit)"
         " y = Mul(f, s)"]),
    "dynamic-product": Example(
        [f"{BYTES} y = com.microsoft.DynamicQuantizeMatMul(z, v, unit, shift, g)"],
        ["y = MatMul(z, w)"]),
    "scaled-integer-product": Example(
        [f"{BYTES} y = com.microsoft.MatMulIntegerToFloat(q, v, step, unit, at, shift, g)"],
        ["y = MatMul(z, w)"]),
    "quantized-attention": Example(
        [f"{BYTES} p = Concat<axis=1>(v, v, v) b = Concat<axis=0>(g, g, g)"
         ' y = com.microsoft.QAttention<num_heads=2>(q, p, b, step, unit, "", at, shift)'],
        ["y = Softmax(z)"]),
    "dynamic-quantize": Example(
        [f"a = {source} q, s, at = DynamicQuantizeLinear(a) y = DequantizeLinear(q, s, at)"
         for source in ("Identity(z)", "Abs(z)", "Mul(z, zero)")],
        ["q = QuantizeLinear(z, half) y = DequantizeLinear(q, half)"]),
    "log-softmax": Example(
        ["a = Mul(z, loud) y = LogSoftmax<axis=1>(a)", "y = LogSoftmax(x)"], ["y = Softmax(x)"]),
    "mean": Example(["y = Mean(x, g, one)", "y = Mean(x)"], ["y = ReduceMean(x)"]),
    "fused-matmul": Example(
        ["y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(z, w)"], ["y = MatMul(z, w)"]),
    "sign": Example(
        ["a = Relu(x) b = Sub(a, g) y = Sign(b)", "a = Relu(x) y = Sign(a)"],
        ["a = Sign(given) y = Cast<to=1>(a)"]),
    "constant-of-shape": Example(
        ["s = Shape(x) y = ConstantOfShape<value=float[1] {3}>(s)",
         "s = Shape(z) y = ConstantOfShape(s)"],
        ["s = Shape(x) a = ConstantOfShape<value=int64[1] {3}>(s) y = Cast<to=1>(a)"]),
    "dropout": Example(["y = Dropout(x, half)", "y = Dropout(x, zero, on)"], ["y = Identity(x)"]),
    "instance-norm": Example(
        ["y = InstanceNormalization<epsilon=0.1>(image, pair, pair)"], ["y = LRN<size=3>(image)"]),
    "batch-norm": Example(
        ["a, b = Split<num_outputs=2>(g) mean = Neg(a) spread = Abs(b)"
         " n, m, v = BatchNormalization<training_mode=1>(image, pair, a, mean, spread)"
         " s = ReduceSum<keepdims=0>(v) t = ReduceSum<keepdims=0>(m) y = Sum(n, s, t)"],
        ["y = BatchNormalization(image, pair, pair, pair, pair)"]),
    "norm-statistics": Example(
        ["n, m, s = LayerNormalization(z, g, g) y = Sum(n, m, s)",
         'n, "", s = LayerNormalization<axis=1, epsilon=0.1>(z, g) y = Mul(n, s)'],
        ["y = LayerNormalization(z, g)"]),
    "layer-norm-in-parts": Example(
        ["y = LayerNormalization(z, g, g)", "y = LayerNormalization<axis=1, epsilon=0.1>(z, g)"],
        ["n, m = LayerNormalization(z, g) y = Add(n, m)"]),
    "scatter-add": Example(
        ['i = Expand(rows, fours) y = ScatterElements<reduction="add">(w, i, w)',
         'i = Expand(places, fours) y = ScatterElements<axis=-1, reduction="add">(w, i, w)',
         'i = Expand(last, fours) y = ScatterElements<axis=1, reduction="add">(w, i, w)',
         'y = ScatterElements<axis=1, reduction="add">(x, given, x)',
         'a = Gather(w, a0) y = ScatterElements<axis=1, reduction="add">(w, places, a)'],
        ['y = ScatterElements<axis=1, reduction="max">(x, given, x)']),
    "scatter-add-rows": Example(
        ['y = ScatterND<reduction="add">(w, rows, w)',
         'i = Concat<axis=1>(rows, rows) y = ScatterND<reduction="add">(w, i, g)'],
        ['y = ScatterND<reduction="mul">(w, rows, w)']),
    "conv-transpose": Example(
        [UPSAMPLED % "strides=[2,3], dilations=[1,2], output_padding=[1,0]",
         UPSAMPLED % "group=2, strides=[2,1], pads=[2,0,2,0]"],
        [UPSAMPLED % "pads=[1,0,0,0]", UPSAMPLED % 'auto_pad="SAME_UPPER"']),
    "max-pool": Example([POOL % "pads=[1,0,0,1]"], [POOL % "storage_order=1"]),
    "pool-for-winners": Example([POOL % "strides=[2,2]"], [POOL % "strides=[1,2]"]),
    "scatter-by-element": Example(
        ['y = ScatterND<reduction="add">(w, rows, w)'],
        ["part = Gather(w, a0) place = Gather(rows, a0) y = ScatterND(w, place, part)"]),
    "draw-with-dropout": Example([NOISE % ""], [NOISE % "<high=2.0>"]),
}
# fmt: on
