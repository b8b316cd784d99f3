"""The fused ops that can stand for an attention. A target lists those that it wants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ampc.graph.builder import Tensor
from ampc.graph.edit import take_over
from ampc.rewrite.attention.facts import Facts
from ampc.rewrite.attention.find import ROWS, Attention, Operand
from ampc.rewrite.attention.projections import (
    joined_bias,
    joined_weight,
)
from ampc.rewrite.attention.site import BY_HEAD, Site
from ampc.targets.target import AttentionPolicy


@dataclass(frozen=True)
class Lowering:
    op: str
    build: Callable[[Site], Tensor]
    objection: Callable[[Facts, AttentionPolicy], str | None] = lambda *_: None
    """Why it cannot stand for an attention."""
    suits: Callable[[Facts], bool] = lambda _: True
    """Whether it then reaches a fused kernel with no more work around it than another would."""
    opset: int = 13


def _standard(site: Site) -> Tensor:
    facts, attention = site.facts, site.attention
    caches = [] if attention.is_causal else facts.caches
    target = site.m.scope.target
    attributes: dict[str, Any] = {"softcap": attention.scores.cap or None}
    is_by_row = bool(caches) or (facts.has_rows and not (target and target.attention.is_by_head))
    if caches:
        query = site.rows(0)
        key, value = (site.arranged(cache.added, ("b", "s", "hd")) for cache in caches)
        site.scale *= caches[0].present.factor
        site.absorb([node for cache in caches for node in cache.nodes])
    elif is_by_row:
        query, key, value = map(site.rows, range(3))
    else:
        query = site.arranged(attention.query, BY_HEAD)
        key, value = (site.arranged(part, "bhsd") for part in facts.parts[1:])
    if is_by_row:
        attributes["q_num_heads"] = attention.heads
        attributes["kv_num_heads"] = attention.heads // attention.group
    pasts = [cache.past for cache in caches]
    mask = site.mask(query, key, *pasts[:1])
    query = site.silenced(query)
    y, *presents = site.b.multi(
        "Attention", 1 + len(caches), query, key, value, mask, *pasts,
        scale=site.scale, is_causal=int(facts.is_causal(*pasts[:1])) or None, **attributes,
    )  # fmt: skip
    result = site.finished(y, ROWS if is_by_row else "bhgsd")
    for cache, present in zip(caches, presents, strict=True):
        take_over(site.b.model, cache.present.value, present.value)
        if cache.copies:
            site.m.anchor.prepend(cache.copies)
    return result


def _multi_head(site: Site) -> Tensor:
    facts, attention = site.facts, site.attention
    query = site.rows(0)
    if facts.has_rows:
        key, value = (_repeated_rows(site.rows(index), attention) for index in (1, 2))
    else:
        key, value = (_repeated(site, part) for part in facts.parts[1:])
    mask = site.mask(query, key)
    query = site.silenced(query)
    target, depth = site.m.scope.target, attention.value.depth
    padding = target.attention.value_padding if target and depth == attention.key.depth else 0
    if padding:
        pads = [0] * 7 + [padding]
        value = _by_head(value, attention.heads, lambda x: site.b.Pad(x, pads))
    (y,) = site.b.microsoft(
        "MultiHeadAttention", 1, query, key, value, None, None, mask,
        num_heads=attention.heads, scale=site.scale, unidirectional=int(facts.is_causal()) or None,
    )  # fmt: skip
    if padding:
        y = _by_head(y, attention.heads, lambda x: site.b.Slice(x, [0], [depth], [3]))
    return site.finished(y)


def _by_head(x: Tensor, heads: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    b = x.builder
    return b.Reshape(change(b.Reshape(x, [0, 0, heads, -1])), [0, 0, -1])


def _repeated_rows(x: Tensor, attention: Attention) -> Tensor:
    b, group = x.builder, attention.group
    if group == 1:
        return x
    shared = b.Reshape(x, [0, 0, attention.heads // group, 1, -1])
    return b.Reshape(b.Expand(shared, [group, 1]), [0, 0, -1])


def _repeated(site: Site, part: Operand) -> Tensor:
    """A key or a value with a head for each of the query's."""
    if part.layout.nominal["g"] == site.attention.group:
        return site.arranged(part, BY_HEAD)
    x = site.b.Expand(site.arranged(part, ("b", "h", "g", "s", "d")), [site.attention.group, 1, 1])
    return part.layout.sizes.reshape(x, (x.shape[0], site.attention.heads, *x.shape[3:]))


def _packed(site: Site) -> Tensor:
    facts, attention = site.facts, site.attention
    parts = [projection for projection in facts.projections if projection]
    site.absorb([node for part in parts for node in (*part.view.passed, *part.nodes)])
    x = site.broadcast(parts[0].rows(site.b), attention.query, "bsd")
    weight, bias = site.stored(joined_weight, parts), site.stored(joined_bias, parts)
    (y,) = site.b.microsoft(
        "Attention", 1, x, weight, bias, None, None, site.mask(x, x),
        num_heads=attention.heads, scale=site.scale * parts[0].view.factor * parts[1].view.factor,
    )  # fmt: skip
    return site.finished(y)


def _multi_head_objection(facts: Facts, policy: AttentionPolicy) -> str | None:
    if facts.attention.scores.cap:
        return "its scores are capped, which only the standard's Attention of opset 23 does"
    is_uneven = policy.value_padding or facts.attention.key.depth != facts.attention.value.depth
    if is_uneven and not facts.has_rows:
        return "its keys come head by head, as from a cache, and the op would copy them twice more"
    queries, keys = (part.layout.axes["s"] for part in facts.parts[:2])
    is_aligned = isinstance(keys, int) and keys % 8 == 0
    if policy.misaligns_masks and facts.needs_bias() and queries != keys and not is_aligned:
        return "its mask is not square, which only the standard's Attention of opset 23 takes"
    return None


def _packed_objection(facts: Facts, policy: AttentionPolicy) -> str | None:
    parts, attention = [part for part in facts.projections if part], facts.attention
    inputs = {(part.x.value, tuple(sorted(part.x.strides.items(), key=str))) for part in parts}
    if len(parts) < 3 or len(inputs) > 1 or len({len(part.columns) for part in parts}) > 1:
        return "the query, the key and the value are not equal projections of one tensor"
    if attention.query.length != attention.layout.nominal["s"]:
        return "the mask may have more rows than there are queries"
    if facts.is_exact or not facts.needs_bias():  # without one, an sm80 adds up in 16 bits
        return "it is the best op only with a mask that may leave rows as they are"
    return _multi_head_objection(facts, policy)


LOWERINGS = {
    lowering.op: lowering
    for lowering in (
        Lowering("Attention", _standard, opset=23),
        Lowering(
            "com.microsoft.MultiHeadAttention",
            _multi_head,
            _multi_head_objection,
            suits=lambda facts: facts.has_rows and facts.attention.group == 1,
        ),
        Lowering(
            "com.microsoft.Attention",
            _packed,
            _packed_objection,
            # It copies all three once more, which pays if that also adds the query's bias.
            suits=lambda facts: any(p and p.bias is not None for p in facts.projections[:1]),
        ),
    )
}
