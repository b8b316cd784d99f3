"""What a stored tensor was before it was exported, and the edits that make it that again."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import fresh_name, hand_over_name, value_like
from ampc.graph.query import name_of
from ampc.graph.tensors import FLOAT, Array, detached, is_constant

KEEP_BATCH_NORM = "dynamo=False, training=torch.onnx.TrainingMode.TRAINING"
"""The only settings with which PyTorch exports BatchNorm as it trains it."""


class Kind(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    CONSTANT = enum.auto()
    STATE = enum.auto()
    """A parameter or a buffer: the exporter did not say which."""
    FOLDED = enum.auto()
    """Computed from a parameter or a buffer."""


class Form(enum.Enum):
    """How a tensor's elements relate to those of what its path names."""

    SAME = enum.auto()
    """But for axes of size one."""
    TRANSPOSED = enum.auto()
    PACKED = enum.auto()
    """In some other order, or joined with others. It trains as they would."""
    COMPUTED = enum.auto()
    """A function of them, or a part."""


@dataclass(frozen=True)
class Origin:
    kind: Kind
    paths: tuple[str, ...] = ()
    """As in ``state_dict()``. A tied parameter has several."""
    form: Form = Form.SAME
    replaces: tuple[str, ...] = ()
    """The stored tensors that are now computed from this one. Globs still match their names."""

    @property
    def aliases(self) -> tuple[str, ...]:
        """What a glob may match, besides the tensor's name."""
        return self.paths + self.replaces


@dataclass
class Recovery:
    """A model whose parameters are being given back their identity."""

    model: ir.Model
    origins: dict[str, Origin] = field(default_factory=dict)
    """By tensor. One that is missing has no record."""
    split_from: dict[str, str] = field(default_factory=dict)
    """Each new tensor that the exporter had merged into another, and that other."""
    absent: list[str] = field(default_factory=list)
    """The paths of parameters that the export lists and does not hold."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, hint: str, array: Array, origin: Origin) -> ir.Value:
        tensor = ir.Tensor(np.array(array, order="C"), name=fresh_name(self.model, hint))
        value = ir.Value(
            name=tensor.name, type=ir.TensorType(FLOAT), shape=tensor.shape, const_value=tensor
        )
        self.model.graph.register_initializer(value)
        self.origins[name_of(value)] = origin
        return value

    def split(self, merged: ir.Value, name: str) -> ir.Value:
        """A tensor of its own with the content of ``merged``. Nothing reads it yet."""
        own = value_like(merged, name)
        own.const_value = detached(merged.const_value)
        own.const_value.name = name
        self.model.graph.register_initializer(own)
        self.split_from[name] = self.split_from.get(name_of(merged), name_of(merged))
        return own

    def builder(self, old: ir.Value) -> Builder:
        return Builder(self.model, before=self.model.graph[0], prefix=name_of(old))

    def compute(self, old: ir.Value, new: Tensor, source: ir.Value) -> None:
        """Let ``new``, which is computed from ``source``, stand for the stored ``old``."""
        name = name_of(old)
        old.replace_all_uses_with(new.value, replace_graph_outputs=True)
        del self.model.graph.initializers[name]
        hand_over_name(self.model, old, new.value, "/stored")
        self.split_from.pop(name, None)
        gone = self.origins.pop(name, Origin(Kind.FOLDED))
        if kept := self.origins.get(name_of(source)):
            kept = dataclasses.replace(kept, replaces=(*kept.replaces, name))
            self.origins[name_of(source)] = with_paths(kept, gone.paths)

    def tie_transposed(self, copy: ir.Value, source: ir.Value) -> None:
        self.notes.append(
            f"{copy.name!r} is the transpose of {source.name!r}, and stays tied to it"
        )
        self.compute(copy, self.builder(copy).Transpose(source, perm=[1, 0]), source)


def with_paths(origin: Origin, more: Iterable[str]) -> Origin:
    return dataclasses.replace(origin, paths=tuple(dict.fromkeys((*origin.paths, *more))))


def module_of(path: str) -> str:
    return path.rpartition(".")[0]


def leaf_of(path: str) -> str:
    return path.rpartition(".")[2]


def path_in(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def float_initializers(model: ir.Model) -> list[ir.Value]:
    stored = model.graph.initializers.values()
    return [value for value in stored if is_constant(value) and value.dtype == FLOAT]


def shape_of(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def content(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def is_vector(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape) <= 1


def is_uniform(array: Array) -> bool:
    return array.size == 0 or bool(array.min() == array.max())
