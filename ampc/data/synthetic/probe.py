"""Synthetic inputs made from a graph alone, for when there is no data.

Nothing here knows a name: sizes come from the weights, and values from what each input feeds.
"""

from __future__ import annotations

import hashlib
import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds, required_inputs
from ampc.data.synthetic.scales import stated_scale
from ampc.data.synthetic.sizes import Place, implied_sizes, is_fixed
from ampc.data.synthetic.uses import Table, Uses, uses_of
from ampc.graph.query import element_type, name_of, op_name, operand
from ampc.graph.shapes.declared import Declared, declared_dims
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.size import Size, evaluate, parse
from ampc.graph.tensors import FLOATS, Array

Shape = tuple[int, ...]

_LARGE = 2**16
"""With more elements than this in a batch, rows are fewer and one batch is enough."""
_TOO_LARGE = 2**28
_WORDS = np.array(["a", "the", "model", "1"], object)


@dataclass(frozen=True)
class _Attempt:
    rows: int = 4
    length: int = 32
    side: int = 64
    floats: str = "normal"
    count: int = 3
    """For trip counts and other lone integers."""
    flags: bool | None = None
    """What lone booleans are. None is true in one batch and false in the other."""
    empty_caches: bool = False
    inverted_masks: bool = False
    """Whether boolean masks mark the padding rather than what is kept."""


_ATTEMPTS = (
    _Attempt(),
    _Attempt(flags=False, empty_caches=True, inverted_masks=True),
    _Attempt(rows=1, length=8, side=224, flags=True, count=2),
    _Attempt(floats="uniform", flags=False),
    _Attempt(rows=4, length=4, side=32, flags=False, count=1),
    _Attempt(rows=1, length=128, side=256, floats="uniform", flags=False, empty_caches=True),
    _Attempt(rows=2, length=16, side=28, floats="ones", flags=True, count=1),
    _Attempt(rows=1, length=1, side=32, floats="ones", flags=False, count=0),
)


def synthetic_batches(model: ir.Model) -> Iterator[list[Feeds]]:
    """Attempts at valid inputs for a normalized model, best first, each of one or two batches.

    The caller runs each in turn and takes the first that gives finite outputs. There are none if an
    input is of a kind that cannot be made up.
    """
    inputs = required_inputs(model.graph.inputs)
    if not all(map(_can_be_made, inputs)):
        return
    uses = {value: uses_of(value) for value in inputs}
    implied = implied_sizes(model.graph)
    tried = set()
    for attempt in _ATTEMPTS:
        sizes = _Sizes(uses, implied, attempt)
        if sizes.elements > _LARGE and attempt.rows > 2:
            sizes = _Sizes(uses, implied, replace(attempt, rows=2))
        if sizes.elements > _TOO_LARGE:
            continue
        has_flags = attempt.flags is None and any(map(sizes.is_flag, inputs))
        count = 2 if has_flags or 0 < sizes.elements <= _LARGE else 1
        batches = [_batch(uses, sizes, attempt, number) for number in range(count)]
        digest = hashlib.blake2s(pickle.dumps(batches)).digest()
        if digest not in tried:
            tried.add(digest)
            yield batches


def _can_be_made(value: ir.Value) -> bool:
    kind = value.type.elem_type if isinstance(value.type, ir.SequenceType) else value.type
    return isinstance(kind, ir.TensorType) and kind.dtype != ir.DataType.UNDEFINED


class _Sizes:
    """A shape for each input, in which sizes that are named alike or proved equal are equal."""

    def __init__(
        self, uses: dict[ir.Value, Uses], implied: dict[Place, int], attempt: _Attempt
    ) -> None:
        dims = {value: _declared_or_guessed_dims(value) for value in uses}
        chosen = dict(implied)
        for value, used in uses.items():
            if attempt.empty_caches and used.cache_axis is not None and len(dims[value]) > 2:
                chosen[value, used.cache_axis % len(dims[value])] = 0
        defaults = {
            (value, axis): _default_size(dims[value], axis, uses[value], attempt)
            for value in sorted(uses, key=lambda value: -len(dims[value]))
            for axis in range(len(dims[value]))
        }
        named: dict[str, int] = {}
        for (value, axis), size in [*chosen.items(), *defaults.items()]:
            if value in dims and isinstance(name := dims[value][axis], str):
                named.setdefault(name, size)
        if not attempt.empty_caches:  # "past + 1" is often declared where any length is meant
            named |= {
                s: n for s in named if (n := evaluate(parse(s), named)) is not None and n >= 0
            }
        places = defaults | chosen
        self._symbols: dict[str, int] = {}
        proved: dict[Place, Dim] = {}
        for value, shape in dims.items():
            for axis, dim in enumerate(shape):
                if dim is not None:
                    places[value, axis] = named[dim] if isinstance(dim, str) else dim
                formula = proved[value, axis] = (dims_of(value) or [None] * len(shape))[axis]
                if type(formula) is Size:
                    self._symbols.setdefault(str(formula), places[value, axis])
        self.shapes = {
            value: tuple(self.size(proved[value, a], places[value, a]) for a in range(len(shape)))
            for value, shape in dims.items()
        }
        self.elements = sum(map(math.prod, self.shapes.values()))
        self.length = next((s[1] for s in self.shapes.values() if len(s) > 1), attempt.length)
        """The likeliest length of a sequence."""

    def size(self, dim: Dim, default: int) -> int:
        found = evaluate(dim, self._symbols)
        return default if found is None or found < 0 else found

    def is_flag(self, value: ir.Value) -> bool:
        return value.dtype == ir.DataType.BOOL and math.prod(self.shapes[value]) == 1


def _declared_or_guessed_dims(value: ir.Value) -> Declared:
    if (dims := declared_dims(value)) is not None:
        return dims
    for node in value.consumers():
        weights = [d if isinstance(d, int) else None for d in dims_of(operand(node, 1)) or (None,)]
        if op_name(node) == "Conv":
            return (None, *weights[1:2], *[None] * (len(weights) - 2))
        if op_name(node) == "MatMul" and node.inputs[0] is value:
            return (None, weights[-2:][0])
    return (None, None)


def _default_size(dims: Declared, axis: int, uses: Uses, attempt: _Attempt) -> int:
    if axis == 0:
        return attempt.rows
    open_axes = sum(not is_fixed(dim) for dim in dims[1:])
    if len(dims) < 4 or open_axes < 2 or uses.cache_axis is not None:
        return attempt.length
    is_photo = len(dims) == 4 and any(dim in (1, 3) for dim in dims[1::2])
    return attempt.side if is_photo else min(attempt.side, 32)


def _batch(uses: dict[ir.Value, Uses], sizes: _Sizes, attempt: _Attempt, number: int) -> Feeds:
    batch = {}
    for position, (value, used) in enumerate(uses.items()):
        random = np.random.default_rng([number, position])
        dtype = element_type(value)
        assert dtype is not None
        values = _values(dtype, sizes.shapes[value], used, sizes, attempt, number, random)
        if is_signal(used, sizes.shapes[value], dtype) and (scale := stated_scale(value)):
            values = scale.applied_to(values)
        array = np.array(values, dtype.numpy(), order="C")
        batch[name_of(value)] = [array, array] if isinstance(value.type, ir.SequenceType) else array
    return batch


def _values(
    dtype: ir.DataType,
    shape: Shape,
    uses: Uses,
    sizes: _Sizes,
    attempt: _Attempt,
    number: int,
    random: np.random.Generator,
) -> Any:
    is_lone = math.prod(shape) == 1
    if dtype == ir.DataType.STRING:
        return random.choice(_WORDS, shape)
    if dtype == ir.DataType.BOOL:
        if is_lone:
            return np.full(shape, number == 0 if attempt.flags is None else attempt.flags)
        return _mask(shape, number) ^ attempt.inverted_masks
    if dtype.is_integer():
        lowest, highest = int(dtype.min), int(dtype.max)
        if uses.tables:
            least, most = _index_range(uses.tables, sizes, attempt)
            return _log_uniform(max(least, lowest), min(most, highest), shape, random)
        if uses.lengths and math.prod(shape[1:]) == 1:
            full = min(sizes.size(dim, sizes.length) for dim in uses.lengths)
            return _kept(math.prod(shape), full, 0).reshape(shape)
        is_audio = dtype.bitwidth == 16 and not _is_setting(shape)
        if (dtype.bitwidth <= 8 or is_audio) and not uses.is_mask:  # or pixels, or quantized values
            return random.integers(lowest, highest, shape, endpoint=True)
        if len(shape) == 4 and 3 in shape[1::2] and not uses.is_mask:  # pixels in a wider type
            return random.integers(0, 255, shape, endpoint=True)
        if len(shape) < 2 and not uses.is_mask:
            return np.full(shape, attempt.count)
        return _mask(shape, number)
    if uses.is_mask and len(shape) > 1:
        return _mask(shape, number)
    if uses.bounds_range and is_lone:
        return np.full(shape, attempt.count)
    if attempt.floats == "ones":
        return np.ones(shape)
    is_setting = _is_setting(shape)
    if is_setting or attempt.floats == "uniform":
        return random.uniform(0.5 if is_setting else 0.01, 0.99, shape)
    return random.standard_normal(shape, np.float32)


def _is_setting(shape: Shape) -> bool:
    """A rate, a scale or a temperature."""
    return len(shape) < 2 and math.prod(shape) < 4


def is_signal(uses: Uses, shape: Shape, dtype: ir.DataType) -> bool:
    """Whether an input holds measurements, which could come on any scale."""
    has_a_role = uses.is_mask or uses.bounds_range or uses.tables or _is_setting(shape)
    return dtype in FLOATS and not has_a_role and math.prod(shape) > 0


def _index_range(tables: Sequence[Table], sizes: _Sizes, attempt: _Attempt) -> tuple[int, int]:
    """The least and the greatest id that falls within every table."""
    ranges = []
    for rows, scale, offset, _ in tables:
        last = sizes.size(rows, min(attempt.rows, attempt.length)) - 1
        ranges.append(sorted((-offset / scale, (last - offset) / scale)))
    usable = [ends for ends in ranges if all(map(math.isfinite, ends))] or [[0, 0]]
    least = max(0, *(math.ceil(low) for low, _ in usable))
    return least, max(least, min(math.floor(high) for _, high in usable))


def _log_uniform(least: int, most: int, shape: Shape, random: np.random.Generator) -> Array:
    """Vocabularies put special and frequent tokens first, and those make the largest activations.

    Draws are stratified, so that even a small batch covers every scale of id.
    """
    count = math.prod(shape)
    quantiles = (random.permutation(count) + random.random(count)) / max(count, 1)
    ids = least + np.floor(float(most - least + 2) ** quantiles).astype(np.int64) - 1
    return np.asarray(np.minimum(ids, most).reshape(shape))


def _kept(rows: int, length: int, number: int) -> Array:
    """How many positions of each row are not padding: at least half of them."""
    return length - (np.arange(rows) + number) % 4 * length // 6


def _mask(shape: Shape, number: int) -> Array:
    if len(shape) < 2:
        return (np.arange(math.prod(shape)) < _kept(1, math.prod(shape), number)).reshape(shape)
    kept = _kept(shape[0], shape[-1], number).reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < kept, shape)
