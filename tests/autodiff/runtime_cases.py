"""Cases of ONNX Runtime's fused and quantized ops, whose own kernels are the reference."""
# ruff: noqa: E501  (one case to a line)

import numpy as np

from tests.autodiff.checking import between, case


def ints(*rows):
    return np.array(rows, np.int32)


def fused(text, **inputs):
    return case(text.replace("ms.", "com.microsoft."), dynamic_axes=(0, 1), **inputs)


def stored(name, kind, *shape, low=0, high=256):
    """A Constant node of seeded integers."""
    numbers = np.random.default_rng(len(shape)).integers(low, high, int(np.prod(shape)))
    return f"{name} = Constant<value={kind}{list(shape)} {{{', '.join(map(str, numbers))}}}>()"


def numbers(*shape, low=0.02, high=0.2):
    return np.random.default_rng(1).uniform(low, high, shape).tolist()


ANGLES = np.array(numbers(9, 8, low=-3, high=3))
TABLES = {"cos": np.cos(ANGLES).tolist(), "sin": np.sin(ANGLES).tolist()}
NARROW = {"cos": np.cos(ANGLES[:, :2]).tolist(), "sin": np.sin(ANGLES[:, :2]).tolist()}
PACKED = {"x": (2, 3, 4), "w": between(-0.7, 0.7, 4, 12), "c": (12,)}
QKV = {"xq": (2, 3, 4), "xk": (2, 3, 4), "xv": (2, 3, 4)}
GROUPED = {
    "xq": (2, 3, 64),
    "xk": (2, 3, 32),
    "xv": (2, 3, 32),
    "last": ints(2, 2),
    "total": ints(3),
}
GQA = "y, keys, values = ms.GroupQueryAttention<num_heads=4,kv_num_heads=2"
PLACES = np.array([[0, 1, 2], [5, 3, 8]])
EMBEDDED = {
    "xi": ints([1, 4, 1], [0, 2, 3]),
    "words": (5, 4),
    "places": (6, 4),
    "s": (4,),
    "c": (4,),
}
NBITS = "ms.MatMulNBits<N=3,block_size=16"

ATTENTION = [
    fused("y = ms.Attention<num_heads=2>(x, w, c, m)", **PACKED, m=ints(2, 3)),
    fused("y = ms.Attention<num_heads=2,unidirectional=1>(x, w, c, m)", **PACKED, m=ints([0, 1, 1], [1, 1, 0])),
    fused("y = ms.Attention<num_heads=1,scale=0.3>(x, w, c, m)", **PACKED, m=ints(3, 2, 1, 0)),
    fused('y = ms.Attention<num_heads=2,qkv_hidden_sizes=[2,2,8]>(x, w, c, m, "", a)', **PACKED, m=np.tri(3, dtype=np.int32)[None].repeat(2, 0), a=(1, 2, 3, 3)),
    fused('y, y1 = ms.Attention<num_heads=2,unidirectional=1>(x, w, c, "", p)', **PACKED, p=(2, 2, 2, 2, 2)),
    fused("y = ms.MultiHeadAttention<num_heads=2>(xq, xk, xv, c, m)", **QKV, c=(12,), m=ints([1, 1, 0], [0, 1, 1])),
    fused('y = ms.MultiHeadAttention<num_heads=2>(xq, k, v, "", m, a)', xq=(2, 3, 4), k=(2, 2, 5, 2), v=(2, 2, 5, 2), m=ints(4, 2), a=(2, 1, 3, 5)),
    fused('y, y1, y2 = ms.MultiHeadAttention<num_heads=2,unidirectional=1>(xq, xk, xv, "", "", "", pk, pv)', **QKV, pk=(2, 2, 2, 2), pv=(2, 2, 2, 2)),
    fused(f'{GQA}>(xq, xk, xv, "", "", last, total)', **GROUPED),
    fused(f'{GQA},do_rotary=1,local_window_size=2,softcap=1.5>(xq, xk, xv, "", "", last, total, cos, sin)', **GROUPED, **TABLES),
    fused(f'{GQA},do_rotary=1,rotary_interleaved=1>(x, "", "", "", "", last, total, cos, sin)', x=(2, 3, 128), last=ints(2, 2), total=ints(3), **TABLES),
    fused(f'{GQA}>(xq, xk, xv, "", "", last, total, "", "", "", a, sinks)', **GROUPED, a=(1, 4, 3, 3), sinks=(4,)),
    fused(f'{GQA},smooth_softmax=1>(xq, xk, xv, "", "", last, total)', **GROUPED),
    fused("y, y1, y2 = ms.GroupQueryAttention<num_heads=2,kv_num_heads=1,do_rotary=1>(xq, xk, xv, pk, pv, last, total, cos, sin)",
          xq=(2, 1, 32), xk=(2, 1, 16), xv=(2, 1, 16), pk=(2, 1, 3, 16), pv=(2, 1, 3, 16), last=ints(3, 1), total=ints(4), **TABLES),
]  # fmt: skip

EMBEDDINGS = [
    fused("y = ms.RotaryEmbedding(x, at, cos, sin)", x=(2, 3, 8), at=PLACES, **NARROW),
    fused("y = ms.RotaryEmbedding<interleaved=1>(z, at, cos, sin)", z=(2, 2, 3, 4), at=np.array([2]), **NARROW),
    fused("y = ms.RotaryEmbedding<num_heads=2,rotary_embedding_dim=4>(x, at, cos, sin)", x=(2, 3, 12), at=PLACES, **NARROW),
    fused('y, count = ms.EmbedLayerNormalization(xi, "", words, places, "", s, c)', **EMBEDDED),
    fused("y, count, y1 = ms.EmbedLayerNormalization<epsilon=0.1>(xi, xs, words, places, kinds, s, c, m, at) y2 = Cast<to=1>(count)",
          **EMBEDDED, xs=ints([0, 0, 1], [0, 1, 1]), kinds=(2, 4), m=ints([1, 1, 0], [1, 1, 1]), at=ints([5, 0, 2])),
]  # fmt: skip

QUANTIZED = [
    fused(f"{stored('q', 'uint8', 3, 2, 8)} y = {NBITS},K=32,bits=4>(x, q, s)", x=(2, 2, 32), s=numbers(6)),
    fused(f'{stored("q", "uint8", 3, 3, 8)} {stored("z", "uint8", 3, 2)} y = {NBITS},K=40,bits=4>(x, q, s, z, "", c)', x=(2, 2, 40), s=numbers(3, 3), c=(3,)),
    fused(f"{stored('q', 'uint8', 3, 2, 16)} {stored('z', 'uint8', 6)} y = {NBITS},K=32,bits=8>(x, q, s, z)", x=(2, 2, 32), s=numbers(6, low=0.002, high=0.01)),
    fused(f"{stored('q', 'uint8', 3, 2, 4)} y = {NBITS},K=32,bits=2>(x, q, s)", x=(2, 2, 32), s=numbers(6)),
    fused(f"{stored('q', 'uint8', 3, 2, 8)} y = {NBITS},K=32,bits=4>(x, q, s, z)", x=(2, 2, 32), s=numbers(6), z=numbers(6, low=5, high=9)),
    fused(f"{stored('q', 'int8', 4, 3, low=-99, high=99)} w = DequantizeLinear(q, s) y = MatMul(x, w)", x=(2, 2, 4), s=numbers(3, high=0.03)),
]  # fmt: skip

ALL = [*ATTENTION, *EMBEDDINGS, *QUANTIZED]
