"""ONNX Runtime's attention ops. Inside, a tensor is ``[batch, heads, length, depth]``."""

from __future__ import annotations

import functools

from ampc.graph.builder import Tensor
from ampc.graph.query import operand
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import INT64, largest
from ampc.rewrite.decompositions.checks import without
from ampc.rewrite.decompositions.embeddings import rotated
from ampc.rewrite.decompositions.tensors import (
    join_heads,
    optional,
    positions,
    split_heads,
    spread_to,
)
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition

_PADDING_BIAS = -10000.0


def _needs_sizes(m: Match, *indices: int) -> str | None:
    """These operands must have a known width, and all that are present a known rank."""
    if any(value is not None and dims_of(value) is None for value in m.root.inputs):
        return "the rank of an operand is unknown"
    widths = (dims[-1] for index in indices if (dims := dims_of(operand(m.root, index))))
    return None if all(isinstance(width, int) for width in widths) else "its head size is unknown"


def _scores(m: Match, q: Tensor, k: Tensor) -> Tensor:
    depth = q.shape[-1]
    assert isinstance(depth, int)
    scale = m.attribute("scale") or depth**-0.5
    return _by_group(q * scale, m.b.Transpose(k, perm=[0, 1, 3, 2]))


def _by_group(left: Tensor, right: Tensor) -> Tensor:
    """A product in which several heads may share one of ``right``, which is not copied for each."""
    b, heads, groups = left.builder, left.shape[1], right.shape[1]
    if heads == groups or not (isinstance(heads, int) and isinstance(groups, int)):
        return left @ right
    rows = b.size(left, 2) * (heads // groups)
    stacked = b.Reshape(left, b.vector(b.size(left, 0), groups, rows, b.size(left, 3)))
    return b.Reshape(stacked @ right, b.vector(b.shape(left, 0, 3), b.size(right, 3)))


def _hidden(visible: Tensor, like: Tensor, bias: float | None = None) -> Tensor:
    """What is added to the scores: zero where they are ``visible``."""
    b, dtype = like.builder, like.dtype
    return b.Where(visible, b.constant(0, dtype), -largest(dtype) if bias is None else bias)


def _kept_keys(mask: Tensor, scores: Tensor) -> Tensor:
    """From each row's length, its ends and then its starts, or ones for the keys that count."""
    b = mask.builder
    batch, queries, keys = (b.size(scores, axis) for axis in (0, 2, 3))
    if mask.rank == 1:
        bounds, column = mask.cast(INT64), positions(keys)
        ends = b.Slice(bounds, [0], batch)
        rest = b.Slice(b.Concat(bounds, ends, axis=0), batch, batch * 2)
        starts = rest * b.Equal(b.Shape(mask), batch * 2).cast(INT64)
        kept = (column < b.Unsqueeze(ends, [1])) & (column >= b.Unsqueeze(starts, [1]))
    else:
        kept = mask > 0
    return b.Unsqueeze(
        spread_to(kept, batch, queries, keys) if mask.rank == 3 else spread_to(kept, batch, keys),
        [1] if mask.rank == 3 else [1, 2],
    )


def _attend(
    m: Match,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Tensor | None,
) -> Tensor:
    b, scores = m.b, _scores(m, q, k)
    terms = [] if bias is None else [bias]
    if mask is not None:
        fill = m.attribute("mask_filter_value", _PADDING_BIAS)
        terms.append(_hidden(_kept_keys(mask, scores), scores, fill))
    if m.attribute("unidirectional"):
        places = positions(b.size(q, 2))
        places = places if past is None else places + b.size(past, 2)
        terms.append(_hidden(positions(b.size(k, 2)) <= b.Unsqueeze(places, [1]), scores))
    return join_heads(b.Softmax(functools.reduce(b.Add, terms, scores), axis=-1) @ v)


def check_packed(m: Match, mask: int = 3) -> str | None:
    if len(dims_of(operand(m.root, mask)) or ()) > 3:
        return "its mask has four axes"
    return _needs_sizes(m, 1) or without(m, "do_rotary", "past_present_share_buffer")


@decomposition("packed-attention", "com.microsoft.Attention", check=check_packed, opset=18)
def packed_attention(m: Match) -> list[Tensor]:
    x, weight, bias, mask, past, score_bias = optional(m, 6)
    assert x is not None and weight is not None
    return attend_to_self(
        m, x @ weight if bias is None else x @ weight + bias, mask, past, score_bias
    )


def attend_to_self(
    m: Match, packed: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The result and the cache, given the queries, keys and values side by side."""
    b, total = m.b, packed.shape[-1]
    assert isinstance(total, int)
    parts = b.multi("Split", 3, packed, m.attribute("qkv_hidden_sizes", [total // 3] * 3), axis=2)
    q, k, v = (split_heads(part, m.attribute("num_heads")) for part in parts)
    old_keys = None
    if past is not None:
        old_keys = b.Gather(past, 0)
        k, v = b.Concat(old_keys, k, axis=2), b.Concat(b.Gather(past, 1), v, axis=2)
    y = _attend(m, q, k, v, mask, bias, old_keys)
    if len(m.outputs) == 1:
        return [y]
    return [y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]


def _check_multi_head(m: Match) -> str | None:
    if len(m.outputs) > 3 and m.outputs[3].name:
        return "it also gives its scores"
    return _needs_sizes(m, 0, 1, 2) or without(m, past_sequence_length=8, cache_indirection=9)


@decomposition(
    "multi-head-attention", "com.microsoft.MultiHeadAttention", check=_check_multi_head, opset=18
)
def multi_head_attention(m: Match) -> list[Tensor]:
    b, heads = m.b, m.attribute("num_heads")
    *given, bias, mask, score_bias, old_keys, old_values = optional(m, 8)
    parts = [part for x in given if x is not None for part in _unstacked(x)]
    if bias is not None:
        widths = [x.shape[-1] if x.rank == 3 else heads * x.shape[-1] for x in parts]
        shifts = zip(parts, b.multi("Split", 3, bias, widths), strict=True)
        # Keys and values that come in heads are those of an earlier call, and have their bias.
        parts = [x + shift if x.rank == 3 else x for x, shift in shifts]
    q, k, v = (split_heads(x, heads) if x.rank == 3 else x for x in parts)
    if old_keys is not None:
        k, v = b.Concat(old_keys, k, axis=2), b.Concat(old_values, v, axis=2)
    return [_attend(m, q, k, v, mask, score_bias, old_keys), k, v]


def _unstacked(x: Tensor) -> list[Tensor]:
    """``[batch, length, heads, count, depth]`` holds two or three operands."""
    if x.rank < 5:
        return [x]
    b, (*_, heads, count, depth) = x.builder, x.shape
    assert isinstance(heads, int) and isinstance(count, int) and isinstance(depth, int)
    flat = b.vector(b.shape(x, 0, 2), heads * depth)
    return [b.Reshape(part, flat) for part in b.multi("Split", count, x, [1] * count, axis=3)]


def _check_grouped(m: Match) -> str | None:
    return _needs_sizes(m, 0, 1, 2) or without(
        m,
        "qk_output",
        "sliding_window_cache",
        "kv_cache_bit_width",
        k_scale=12,
        v_scale=13,
        q_norm_weight=14,
        query_seqlens=16,
    )


@decomposition(
    "grouped-attention", "com.microsoft.GroupQueryAttention", check=_check_grouped, opset=18
)
def grouped_attention(m: Match) -> list[Tensor]:
    b, given = m.b, optional(m, 12)
    old_keys, old_values, last, total, cos, sin, places, bias, sinks = given[3:]
    assert last is not None and total is not None
    q, k, v = _grouped_heads(m, *given[:3])
    batch, length = b.size(q, 0), b.size(q, 2)
    used = b.Reshape(last, b.vector(batch, 1)).cast(INT64) + 1
    # Each row's new tokens follow its own cached ones. A prompt has none, and is padded at the end.
    cached = b.Max(used - length, 0)
    own_places = cached + positions(length)
    if m.attribute("do_rotary"):
        assert cos is not None and sin is not None
        at = own_places if places is None else spread_to(places, batch, length)
        q, k = (rotated(x, at, cos, sin, m.attribute("rotary_interleaved", 0)) for x in (q, k))
    if old_keys is not None and old_values is not None:
        room = b.Max(b.Reshape(total, [1]).cast(INT64), b.size(old_keys, 2))
        k, v = (_written(old, new, cached, room) for old, new in ((old_keys, k), (old_values, v)))

    scores = _scores(m, q, k)
    if cap := m.attribute("softcap"):
        scores = b.Tanh(scores / cap) * cap
    if bias is not None:
        scores = scores + bias
    keys, queries = positions(b.size(k, 2)), b.Unsqueeze(own_places, [1, 3])
    visible = keys <= queries if m.attribute("causal", 1) else keys < b.Unsqueeze(used, [1, 3])
    if (window := m.attribute("local_window_size", -1)) > 0:
        visible = visible & (keys > queries - window)
    scores = scores + _hidden(visible, scores)
    return [join_heads(_by_group(_weights(m, scores, sinks), v)), k, v]


def _grouped_heads(m: Match, *given: Tensor | None) -> list[Tensor]:
    counts = [m.attribute("num_heads"), *[m.attribute("kv_num_heads")] * 2]
    parts = [x for x in given if x is not None]
    if len(parts) == 1:
        return m.b.multi("Split", 3, split_heads(parts[0], sum(counts)), counts, axis=1)
    return [split_heads(x, count) for x, count in zip(parts, counts, strict=True)]


def _written(old: Tensor, new: Tensor, cached: Tensor, room: Tensor) -> Tensor:
    """A cache of length ``room``: each row's first ``cached`` entries, its new ones, and zeros."""
    b, places = old.builder, positions(room)
    after = b.Min(places - cached, b.size(new, 2)) + b.size(old, 2)
    sources = b.Unsqueeze(b.Where(places < cached, places, after), [1, 3])
    joined = b.Pad(b.Concat(old, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    index = spread_to(sources, b.shape(new, 0, 2), room, b.size(new, 3))
    return b.GatherElements(joined, index, axis=2)


def _weights(m: Match, scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score in each row, which takes a share and has no value."""
    b = m.b
    if sinks is None and m.attribute("smooth_softmax", 0) != 1:
        return b.Softmax(scores, axis=-1)
    sink = b.constant(0, scores.dtype) if sinks is None else b.Reshape(sinks, [-1, 1, 1])
    column = spread_to(sink, b.shape(scores, 0, 3), 1)
    return b.Slice(b.Softmax(b.Concat(column, scores, axis=3), axis=-1), [1], [2**63 - 1], [3])
