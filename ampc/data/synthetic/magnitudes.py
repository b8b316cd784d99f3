"""The other scales on which a float input may come: pixels, int16 audio, and near silence."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.data.decoding.roles import find_decoder
from ampc.data.feeds import Feeds, required_inputs
from ampc.data.synthetic.probe import Shape, is_signal
from ampc.data.synthetic.scales import stated_scale
from ampc.data.synthetic.uses import uses_of
from ampc.graph import ops
from ampc.graph.query import name_of, op_name, operand, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import Array

_BYTE = (255, 64, 16)
_INT16 = (32767, 4096, 512, 64)
_SILENCE = (1e-4, 1e-3, 1e-2)
_LONG_SIGNAL = 8000
_BEFORE_A_TRANSFORM = ops.MOVES | {"Cast", "Add", "Sub", "Mul", "Div"}


class _Kind(enum.Enum):
    IMAGE = enum.auto()
    AUDIO = enum.auto()
    FEATURES = enum.auto()
    STANDARDIZED = enum.auto()
    """Another model's activations, or an input whose scale the model states."""


@dataclass(frozen=True)
class Magnitude:
    inputs: tuple[str, ...]
    description: str
    levels: tuple[float, ...]
    """The largest value: first that of the description, then steps back towards 1."""
    is_likely: bool = True
    """Whether such inputs are so common that a user must be told if they fail."""
    is_wave: bool = False

    def feeds(self, base: Feeds, level: float) -> Feeds:
        made = dict(base)
        for position, name in enumerate(self.inputs):
            random, shape = np.random.default_rng(position), base[name].shape
            unit = _wave(shape, random) if self.is_wave else _pixels(shape, random)
            made[name] = (level * unit).astype(base[name].dtype)
        return made


def other_magnitudes(model: ir.Model, base: Feeds) -> Iterator[Magnitude]:
    """Inputs of one kind change together, as two frames or two channels would."""
    groups: dict[_Kind, list[str]] = {}
    if (decoder := find_decoder(model)) and decoder.generates:
        return  # its floats are a cache or an encoder's states, which no user scales
    own = {cache.past for cache in decoder.caches} if decoder else set()
    for value in (value for value in required_inputs(model.graph.inputs) if value not in own):
        if isinstance(value.type, ir.TensorType) and (kind := _kind(value, base[name_of(value)])):
            groups.setdefault(kind, []).append(name_of(value))
    for kind, members in groups.items():
        names = tuple(members)
        if kind is _Kind.AUDIO:
            yield Magnitude(names, "as int16 audio", _INT16, is_wave=True)
            yield Magnitude(names, "near silence", _SILENCE, is_wave=True)
        elif kind is _Kind.STANDARDIZED:
            yield Magnitude(names, "from 0 to 255", _BYTE[:1], is_likely=False)
        else:
            yield Magnitude(names, "from 0 to 255", _BYTE)


def _kind(value: ir.Value, array: Array) -> _Kind | None:
    uses, shape = uses_of(value), array.shape
    if value.dtype is None or not is_signal(uses, shape, value.dtype):
        return None
    if stated_scale(value):
        return _Kind.STANDARDIZED if np.abs(array).max() < _BYTE[0] / 2 else None
    if _is_audio(value, shape):
        return _Kind.AUDIO
    if len(shape) > 2 and uses.cache_axis not in (None, 0, 1, -1, len(shape) - 1):
        return None  # a decoder's past
    if len(shape) > 2 and not {1, 3, 4}.isdisjoint(_channel_counts(value, shape)):
        return _Kind.IMAGE
    is_attended = sum(node.op_type in ops.LAYERS for node in value.consumers()) >= 3  # Q, K and V
    return _Kind.FEATURES if len(shape) <= 2 and not is_attended else _Kind.STANDARDIZED


def _channel_counts(value: ir.Value, shape: Shape) -> list[int]:
    """The sizes of the axes where an image would have its channels."""
    if len(shape) == 3:  # a lone image, whose first axis is not a batch's
        return [dim for dim in (dims_of(value) or ())[::2] if dim == 3 and isinstance(dim, int)]
    return [shape[1], shape[-3], shape[-1]]


def _is_audio(value: ir.Value, shape: Shape) -> bool:
    """One long axis, or one that is filtered or transformed as a single channel."""
    if len(shape) > 3 or (len(shape) == 3 and min(shape[1:]) > 2):
        return False
    dims = dims_of(value) or (None,)
    is_multiplied = any(node.op_type in ("MatMul", "Gemm") for node in value.consumers())
    is_open = len(shape) == 2 and not isinstance(dims[-1], int)
    if not is_multiplied and (is_open or max(shape) >= _LONG_SIGNAL):
        return True
    pending, seen = [value], {value}
    while pending:
        for node in pending.pop().consumers():
            op, weights = op_name(node), dims_of(operand(node, 1)) or ()
            is_filter = op == "Conv" and len(weights) == 3 and weights[1] in (1, 2)
            if is_filter or op in ("STFT", "DFT"):
                return True
            if op in _BEFORE_A_TRANSFORM:
                pending += (result for result in results(node) if result not in seen)
                seen.update(results(node))
    return False


def _pixels(shape: Shape, random: np.random.Generator) -> Array:
    """Noise with much pure black and white, for the hard edges that filters answer most."""
    return np.clip(random.uniform(-0.25, 1.25, shape), 0, 1)


def _wave(shape: Shape, random: np.random.Generator) -> Array:
    """A tone over noise: a transform gathers a tone into one band, far above any of noise."""
    time = np.arange(np.prod(shape)).reshape(shape)
    return np.asarray(0.7 * np.sin(0.17 * time) + random.uniform(-0.3, 0.3, shape))
