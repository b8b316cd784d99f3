"""A decoder's feeds: a prompt made whole, and the step that follows another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.decoding.roles import Control, Decoder, Role, find_decoder
from ampc.data.feeds import Feeds, Note, as_supplied, conform, read_batches
from ampc.data.synthetic.probe import synthetic_batches
from ampc.graph.caches import Cache, Update
from ampc.graph.query import name_of
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size, evaluate
from ampc.graph.tensors import Array
from ampc.support.errors import AmpcError, listing, one_line

Given = Mapping[str, Any]


def model_batches(data: Any, model: ir.Model, note: Note | None = None) -> Iterator[Feeds]:
    """As ``read_batches``, but a decoder's data may leave out what follows from the prompt."""
    inputs = list(model.graph.inputs)
    if (decoder := find_decoder(model)) is None:
        yield from read_batches(data, inputs, note)
        return
    supplied, once = _suppliable(decoder), note and functools.cache(note)
    lenient = [as_supplied(value) if value.name in supplied else value for value in inputs]
    for given in read_batches(data, lenient, once):
        if once and (missing := [name for name in supplied if name not in given]):
            once(f"the data lacks {listing(missing, 3)}, so they were made to suit its prompts")
        yield conform(whole_prompt(decoder, given), inputs)


def synthetic_prompts(model: ir.Model, decoder: Decoder) -> Iterator[list[Feeds]]:
    """Made-up tokens on an empty cache, since noise is unlike any cache that a model fills."""
    supplied = _suppliable(decoder)
    for attempt in synthetic_batches(model) if supplied else ():
        given = {name: item for name, item in attempt[0].items() if name not in supplied}
        try:
            prompt = whole_prompt(decoder, given, padded=True)
        except AmpcError:
            continue
        yield [prompt]
    yield from synthetic_batches(model)


@contextlib.contextmanager
def _inferring(what: str) -> Iterator[None]:
    """Roles are inferred, and a wrong one shows as arrays that do not fit together."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise AmpcError(f"{what}: {one_line(error)}") from error


@_inferring("the data must have all inputs, since the missing ones could not be made")
def whole_prompt(decoder: Decoder, given: Given, padded: bool = False) -> Feeds:
    """``padded`` ends every second row early, if a mask has to be made."""
    feeds, supplied = dict(given), _suppliable(decoder)
    if all(name in feeds for name in supplied):
        return feeds
    rows, count = _extent(decoder, feeds)
    own = [name_of(c.past) for c in decoder.caches if c.update is not Update.HELD]
    if (absent := [name for name in own if name not in feeds]) and len(absent) < len(own):
        raise AmpcError(f"the data has a part of the cache, but lacks {listing(absent)}")
    past = 0 if absent else _past_length(decoder, feeds, count)
    for cache in decoder.caches:
        if (name := name_of(cache.past)) not in feeds:
            if past:
                raise AmpcError(f"the data has a part of the cache, but lacks {name!r}")
            feeds[name] = _empty(decoder, cache, given, rows)
    kept = np.ones((rows, past + count), bool)
    if (mask := decoder.control(Role.MASK)) and name_of(mask.value) in feeds:
        stated = _kept(mask, feeds)
        if stated.shape == kept.shape:
            kept = stated
    elif mask and padded and not _has_fixed_length(decoder):
        kept[1::2, past + count - count // 4 :] = False
    for control in decoder.controls:
        if (name := name_of(control.value)) not in feeds:
            feeds[name] = _as(control.value, _first(decoder, control, kept, count))
    return feeds


@_inferring("the output that was taken for the scores does not suit the tokens")
def next_scores(decoder: Decoder, feeds: Given, outputs: Given) -> Array:
    """For each row, the scores after its last token that is no padding; or the model's choice."""
    assert decoder.scores is not None
    scores: Array = outputs[name_of(decoder.scores)]
    rows, count = _extent(decoder, feeds)
    width = scores.shape[-1] if scores.dtype.kind == "f" else 1
    by_position = scores.reshape(rows, -1, width)
    last = np.full(rows, -1)
    mask = decoder.control(Role.MASK)
    if mask and by_position.shape[1] == count and not _overwrites(decoder):
        last -= _kept(mask, feeds)[:, ::-1][:, :count].argmax(axis=1)
    return by_position[np.arange(rows), last, : decoder.vocabulary]


def has_padding(decoder: Decoder, feeds: Given) -> bool:
    """Whether some of the new tokens are padding."""
    if (mask := decoder.control(Role.MASK)) is None or _overwrites(decoder):
        return False
    return not _kept(mask, feeds)[:, -_extent(decoder, feeds)[1] :].all()


def greedy(scores: Array) -> Array:
    return np.asarray(scores.argmax(axis=1) if scores.dtype.kind == "f" else scores[:, 0])


@_inferring("the inputs of the next step could not be made")
def next_step(decoder: Decoder, feeds: Given, outputs: Given) -> Feeds:
    """The cache fed back, with each row's best token, or else with the last input once more."""
    following = dict(feeds)
    for cache in decoder.caches:
        present = outputs[name_of(cache.present)]
        if present.size or cache.update is not Update.HELD:
            following[name_of(cache.past)] = present
    before = count = _extent(decoder, feeds)[1]
    if (lead := decoder.lead) is not None:
        dims = declared_dims(lead) or ()
        if len(dims) > 1 and not isinstance(dims[1], int):
            count = 1
            for name in _for_each_token(decoder, lead):
                following[name] = np.ascontiguousarray(feeds[name][:, -1:])
        if decoder.generates:
            tokens, like = greedy(next_scores(decoder, feeds, outputs)), following[name_of(lead)]
            following[name_of(lead)] = _as(lead, np.repeat(tokens, count).reshape(like.shape))
    for control in decoder.controls:
        name = name_of(control.value)
        following[name] = _as(control.value, _advanced(decoder, control, feeds, before, count))
    return following


def _suppliable(decoder: Decoder) -> list[str]:
    """An encoder's keys can be left out only where a branch of the decoder computes them."""
    if decoder.lead is None:
        return []
    has_switch = decoder.control(Role.SWITCH) is not None
    caches = [
        cache.past
        for cache in decoder.caches
        if (has_switch if cache.update is Update.HELD else _can_be_emptied(cache))
    ]
    return [name_of(value) for value in (*(c.value for c in decoder.controls), *caches)]


def _can_be_emptied(cache: Cache) -> bool:
    """Only the user knows how long a buffer of open length is to be."""
    open_axes = sum(not isinstance(dim, int) for dim in declared_dims(cache.past) or ())
    return cache.update is Update.APPENDED or open_axes <= 1


def _overwrites(decoder: Decoder) -> bool:
    return all(cache.update in (Update.OVERWRITTEN, Update.HELD) for cache in decoder.caches)


def _has_fixed_length(decoder: Decoder) -> bool:
    return all(cache.axis is None for cache in decoder.caches)


def _extent(decoder: Decoder, feeds: Given) -> tuple[int, int]:
    """The number of rows, and of new positions in each."""
    shape = (1, 1) if decoder.lead is None else (*feeds[name_of(decoder.lead)].shape, 1)
    if not all(shape[:2]):
        raise AmpcError("a prompt in the data has no tokens")
    return shape[0], shape[1]


def _past_length(decoder: Decoder, feeds: Given, count: int) -> int:
    switch = decoder.control(Role.SWITCH)
    if switch and np.all(feeds.get(name_of(switch.value), switch.on) == switch.off):
        return 0
    lengths = [feeds[name_of(c.past)].shape[c.axis] for c in decoder.caches if c.axis is not None]
    if lengths:
        return int(max(lengths))
    for control in (c for c in decoder.controls if name_of(c.value) in feeds):
        if control.role in (Role.POSITIONS, Role.PAST_LENGTH):
            return int(feeds[name_of(control.value)].min())
        if control.role is Role.MASK:
            return max(int(_kept(control, feeds).sum(axis=1).max()) - count, 0)
    if any(feeds[name_of(c.past)].any() for c in decoder.caches if c.update is not Update.HELD):
        names = listing(name_of(control.value) for control in decoder.controls)
        raise AmpcError(f"the cache has a fixed length, so the data must also have {names}")
    return 0


def _empty(decoder: Decoder, cache: Cache, given: Given, rows: int) -> Array:
    symbols: dict[str, int] = {}
    for value in decoder.inputs:
        sizes = getattr(given.get(name_of(value)), "shape", ())
        axes = zip(dims_of(value) or (), sizes, strict=False)
        symbols |= {str(dim): size for dim, size in axes if type(dim) is Size}
    dims = declared_dims(cache.past) or ()
    open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
    length_axis = cache.axis
    if cache.update is Update.HELD and any(open_axes):
        length_axis = open_axes[-1]
    added = dims_of(cache.added) or ()
    shape = []
    for axis, dim in enumerate(dims):
        proved = evaluate(added[axis], symbols) if len(added) == len(dims) else None
        shape.append(dim if isinstance(dim, int) else 0 if axis == length_axis else proved or rows)
    return _as(cache.past, np.zeros(shape))


def _kept(mask: Control, feeds: Given) -> Array:
    """By row, the tokens that the last one attends to."""
    array = feeds[name_of(mask.value)]
    last = array.reshape(len(array), math.prod(array.shape[1:-1]), array.shape[-1])[:, -1]
    is_bias = mask.off < 0
    return np.asarray(last.astype(np.float32) > mask.off / 2 if is_bias else last != mask.off)


def _first(decoder: Decoder, control: Control, kept: Array, count: int) -> Array:
    rows, total = kept.shape
    dims = declared_dims(control.value) or ()
    if control.role is Role.MASK:
        return _first_mask(decoder, control, kept, count)
    if control.role is Role.POSITIONS:
        if len(dims) == 1:
            return np.arange(total - count, total)
        positions = np.maximum(kept.cumsum(axis=1) - 1, 0)[:, total - count :]
        if dims[-2] == 1:
            positions = positions[:1]
        leading = [dim if isinstance(dim, int) else 1 for dim in dims[:-2]]
        return np.broadcast_to(positions, (*leading, *positions.shape))
    number = {
        Role.SWITCH: control.on if total > count else control.off,
        Role.PAST_LENGTH: total - count,
        Role.TOTAL_LENGTH: total,
        Role.LAST_POSITION: total - 1,
    }[control.role]
    each = 1 if control.role in (Role.SWITCH, Role.TOTAL_LENGTH) else rows
    return np.full([dim if isinstance(dim, int) else each for dim in dims], number)


def _first_mask(decoder: Decoder, mask: Control, kept: Array, count: int) -> Array:
    """One that has an axis for the new tokens is causal."""
    dims, total = declared_dims(mask.value) or (), kept.shape[1]
    allowed = kept[:, None]
    if len(dims) > 2 and dims[-2] != 1:
        allowed = allowed & np.tri(count, total, total - count, bool)
    if isinstance(length := dims[-1], int) and length > total:
        ends = (0, length - total) if _overwrites(decoder) else (length - total, 0)
        allowed = np.pad(allowed, ((0, 0), (0, 0), ends))
    if len(dims) == 2:
        allowed = allowed[:, 0]
    elif len(dims) == 4:
        allowed = allowed[:, None].repeat(dims[1] if isinstance(dims[1], int) else 1, axis=1)
    return np.where(allowed, mask.on, mask.off)


def _advanced(decoder: Decoder, control: Control, feeds: Given, before: int, count: int) -> Array:
    """For a step of ``count`` tokens, after one of ``before``."""
    old: Array = feeds[name_of(control.value)]
    if control.role is Role.SWITCH:
        return np.full_like(old, control.on)
    if control.role is Role.POSITIONS:
        return np.asarray(old.max(axis=-1, keepdims=True) + 1 + np.arange(count))
    if control.role is not Role.MASK:
        return np.asarray(old + (before if control.role is Role.PAST_LENGTH else count))
    if old.ndim > 2 and old.shape[-2] > 1:
        old = old[..., -1:, :].repeat(count, axis=-2)
    if _overwrites(decoder) and (used := _used(control, feeds)) + count <= old.shape[-1]:
        old = old.copy()
        old[..., used : used + count] = control.on
        return old
    longer = np.concatenate([old, np.full((*old.shape[:-1], count), control.on)], axis=-1)
    is_fixed = isinstance((declared_dims(control.value) or (None,))[-1], int)
    return longer[..., count:] if is_fixed else longer


def _used(mask: Control, feeds: Given) -> int:
    return int(np.flatnonzero(_kept(mask, feeds).any(axis=0)).max(initial=-1)) + 1


def _for_each_token(decoder: Decoder, lead: ir.Value) -> Iterator[str]:
    """The lead, and those of its length that nothing else advances, such as token types."""
    others = {c.value for c in decoder.controls} | {cache.past for cache in decoder.caches}
    for value in decoder.inputs:
        pairs = ((of(value) or (), of(lead) or ()) for of in (declared_dims, dims_of))
        is_alike = any(len(a) == 2 and a[1] is not None and a[:2] == b[:2] for a, b in pairs)
        is_free = value not in others and value.const_value is None
        if value is lead or (is_alike and is_free and "mask" not in name_of(value)):
            yield name_of(value)


def _as(value: ir.Value, array: Array) -> Array:
    assert value.dtype is not None
    return np.array(array, value.dtype.numpy(), order="C")
