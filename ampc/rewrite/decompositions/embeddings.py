"""ONNX Runtime's embeddings of tokens and positions."""

from __future__ import annotations

from ampc.graph.builder import Tensor
from ampc.graph.query import operand
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import INT64
from ampc.rewrite.decompositions.tensors import (
    join_heads,
    optional,
    positions,
    split_heads,
    spread_to,
)
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


def rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Heads ``[batch, heads, length, depth]``, turned by the angles at ``[batch, length]``."""
    b, depth, pairs = x.builder, x.shape[-1], cos.shape[-1]
    assert isinstance(depth, int) and isinstance(pairs, int)
    if 2 * pairs < depth:
        turning, rest = b.multi("Split", 2, x, [2 * pairs, depth - 2 * pairs], axis=3)
        return b.Concat(rotated(turning, places, cos, sin, interleaved), rest, axis=3)
    axis = 4 if interleaved else 3  # along which the two members of a pair lie
    paired = b.Reshape(x, [0, 0, 0, pairs, 2] if interleaved else [0, 0, 0, 2, pairs])
    first, second = b.multi("Split", 2, paired, [1, 1], axis=axis)
    cos, sin = (b.Unsqueeze(b.Gather(table, places), [1, axis]) for table in (cos, sin))
    turned = paired * cos + b.Concat(second, first, axis=axis) * b.Concat(-sin, sin, axis=axis)
    return b.Reshape(turned, [0, 0, 0, depth])


def _check_rotary(m: Match) -> str | None:
    x, places, cos = (dims_of(operand(m.root, index)) for index in range(3))
    if not x or not cos or places is None:
        return "the rank of an operand is unknown"
    return None if isinstance(x[-1], int) and isinstance(cos[-1], int) else "its width is unknown"


@decomposition("runtime-rotary", "com.microsoft.RotaryEmbedding", check=_check_rotary, opset=18)
def runtime_rotary(m: Match) -> Tensor:
    b, (x, places, cos, sin) = m.b, m.operands
    width, pairs, turning = x.shape[-1], cos.shape[-1], m.attribute("rotary_embedding_dim", 0)
    assert isinstance(width, int) and isinstance(pairs, int)
    if 0 < turning < 2 * pairs:
        cos, sin = (b.Slice(table, [0], [turning // 2], [1]) for table in (cos, sin))
    count = m.attribute("num_heads") if turning else width // (2 * pairs)
    heads = x if x.rank == 4 else split_heads(x, count)
    batch, length = b.size(heads, 0), b.size(heads, 2)
    if places.rank < 2:  # only the first is given
        places = places + positions(length)
    y = rotated(heads, spread_to(places, batch, length), cos, sin, m.attribute("interleaved", 0))
    return y if x.rank == 4 else join_heads(y)


def _check_ids(m: Match) -> str | None:
    return "the rank of its ids is unknown" if dims_of(m.root.inputs[0]) is None else None


@decomposition(
    "embed-layer-norm", "com.microsoft.EmbedLayerNormalization", check=_check_ids, opset=18
)
def embed_layer_norm(m: Match) -> list[Tensor]:
    b = m.b
    ids, segments, words, by_place, by_segment, scale, bias, mask, places = optional(m, 9)
    assert ids is not None
    batch, length = b.size(ids, 0), b.size(ids, 1)
    places = positions(length) if places is None else spread_to(places, batch, length)
    total = b.Gather(words, ids) + b.Gather(by_place, places)
    if segments is not None:
        total = total + b.Gather(by_segment, spread_to(segments, batch, length))
    y = b.LayerNormalization(total, scale, bias, epsilon=m.attribute("epsilon", 1e-12))
    if mask is None:
        lengths = b.Expand(b.constant(0, INT64), batch)
    else:
        lengths = b.ReduceSum(b.Equal(mask, 1).cast(INT64), [1], keepdims=0)
    return [y, lengths.cast(ids.dtype), total]
