"""The ``ampc.step`` metadata of a step, typed. docs/step-format.md describes the same keys.

An *input* is a state input of the step, an *output* one of its outputs, and a *tensor* any value
in its main graph.
"""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any

import pydantic

from ampc.graph.tensors import Array
from ampc.support.config import check_format, parse_json
from ampc.support.errors import AmpcError

FORMAT = 1
METADATA_KEY = "ampc.step"

STEP_COUNT = "step"
"""int64: the updates applied so far. A skipped step does not count."""
GOOD_STEPS = "good_steps"
"""int32: finite steps in a row since the scale last grew. Only with a dynamic scale."""
BAD_STEPS = "bad_steps"
"""int32: overflows in a row. Only if it takes more than one to shrink the scale."""
STOP_UPDATE = "stop_update"
"""bool: while true, the scale and its counters stay as they are. Only with a dynamic scale."""

CROSS_ENTROPY = "cross_entropy"
CAUSAL_LM = "causal_lm"
"""Cross-entropy of each position against the next position's label."""


@dataclass(frozen=True)
class Span:
    """Where one parameter's elements begin in a flattened tensor."""

    tensor: str
    offset: int = 0


@dataclass(frozen=True)
class Parameter:
    state: str
    """The input that holds it: the fp32 one, unless there are no master weights."""
    offset: int
    shape: tuple[int, ...]
    low: Span | None = None
    """The input that holds its 16-bit copy, which must equal the master rounded (O2 only)."""
    slots: dict[str, Span] = field(default_factory=dict)
    """The fp32 inputs that hold its ``velocity``, or its ``moment1`` and ``moment2``."""
    gradient: Span | None = None
    """The tensor that holds its unscaled fp32 gradient, before clipping and decay."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> Span:
        return Span(self.state, self.offset)

    def view(self, array: Array, span: Span | None = None) -> Array:
        """This parameter's part of ``array``, which is its state or the tensor of ``span``."""
        start = (span or self.span).offset
        return array.reshape(-1)[start : start + self.size].reshape(self.shape)


@dataclass(frozen=True)
class Exchange:
    """The tensors that the first half of a step hands to the second. All are fp32.

    Averaging them over micro-batches or ranks gives the step of the joined batch.
    """

    gradients: tuple[str, ...] = ()
    """The gradient buckets, still multiplied by the loss scale."""
    statistics: tuple[str, ...] = ()
    """What the running statistics become, unless the step is skipped."""

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.gradients + self.statistics


@dataclass(frozen=True)
class Objective:
    """A loss that ampc built or recognized, so that evaluation can compute it too."""

    kind: str
    """``cross_entropy``, ``causal_lm``, ``mse``, ``l1`` or ``bce_with_logits``."""
    prediction: str
    """A tensor of the step, perhaps in 16 bits, and a value of the forward model."""
    labels: str
    """A data input or, in a graph's own loss, a tensor that is computed from those."""
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    classes: int | None = None
    """For cross-entropy over a known number of classes: labels lie below this."""
    class_axis: int = -1

    @property
    def has_classes(self) -> bool:
        return self.kind in (CROSS_ENTROPY, CAUSAL_LM)


@dataclass(frozen=True)
class Frozen:
    """A large weight that is not trained, and that the stored forward model leaves out."""

    tensor: str | None
    """The step's initializer that holds it, perhaps rounded. None if the step has none."""
    digest: str
    """Of the original's type, shape and bytes."""


@dataclass(frozen=True)
class Adapter:
    down: str
    """The parameter ``A``, shaped ``[rank, inputs]``."""
    up: str
    """The parameter ``B``, shaped ``[outputs, rank]``."""
    results: tuple[str, ...]
    """In the forward model, each sum of the layer's own result and the adapter's."""


@dataclass(frozen=True)
class Adapters:
    rank: int
    alpha: float
    dropout: float
    modules: dict[str, Adapter]
    """By the path of the layer that each adapts."""
    root: str = ""
    """The path of the transformers model, if the export wrapped another module around it."""
    heads: tuple[str, ...] = ()
    """The paths of the new heads."""
    transposed: tuple[str, ...] = ()
    """The other trained parameters that are the transposes of their modules' own."""


@dataclass(frozen=True)
class Manifest:
    state: dict[str, str]
    """Each state input, and the output that holds its next value."""
    loss: str
    """An output: the unscaled fp32 loss. The scaled loss is this times the ``loss_scale`` fed."""
    found_inf: str | None = None
    """An output: true if a gradient was not finite, so that the step was skipped."""
    loss_scale: str | None = None
    """An fp32 input. None means a fixed scale of 1."""
    learning_rate: str | None = None
    """An fp32 input that the step passes through. None if the model brought its own update."""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    """By their names in the model."""
    fingerprint: str = ""
    """Of the graph and its starting state. The state file's metadata has it under the same key."""

    dtype: str = "float16"
    level: str = "O1"
    target: str = "cuda"
    """The runtime whose kernels and limits the graph was built for."""
    master_grad: bool = False
    optimizer: str | None = None
    """``sgd``, ``momentum``, ``adam`` or ``adamw``. None if the model brought its own update."""
    schedule: dict[str, Any] | None = None
    """A built-in learning-rate schedule, as ``schedules.to_table`` gives it."""
    counters: dict[str, str] = field(default_factory=dict)
    """Scalar inputs by role: ``step``, ``good_steps``, ``bad_steps`` and ``stop_update``."""
    statistics: dict[str, str] = field(default_factory=dict)
    """The model's other state, such as running statistics: its name in the model to its input."""
    exchange: Exchange = Exchange()
    denominator: str | None = None
    """A scalar fp32 tensor, such as the count of labels not ignored, by which the loss was
    divided. It is the batch's weight in an average. If None, the batch size is."""
    objective: Objective | None = None
    terms: tuple[Objective, ...] = ()
    """The cross-entropies within a loss that is more than one, whose labels can be checked."""
    unsplittable: str | None = None
    """Why micro-batches or ranks do not give the loss of the joined batch, if they do not."""
    model_id: str = ""
    """Of the forward graph, its frozen weights, and the names and shapes of what is trained."""
    source: str | None = None
    """The name, without a folder, of the file that the step was compiled from."""
    frozen: dict[str, Frozen] = field(default_factory=dict)
    """By their names in the forward model."""
    paths: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The module paths of weights, where they are not just the name. A tied weight has several."""
    at_inference: dict[str, str] = field(default_factory=dict)
    """Values that differ when not training, such as a masked one, and what stands for each."""
    grad_norm: str | None = None
    """An output: the L2 norm of all unscaled gradients, before clipping and decay."""
    lora: Adapters | None = None
    empty_cache: dict[str, str] = field(default_factory=dict)
    """A decoder's cache, which the step does without: each such input, and its output."""
    recomputes: bool = False
    """Whether the backward pass computes forward tensors again."""

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str, where: str) -> Manifest:
        """Keys that this release does not know are passed over: more may be added to a format."""
        check_format(parse_json(text, where), FORMAT, where)
        try:
            return _READER.validate_json(text, strict=True)
        except pydantic.ValidationError as error:
            raise AmpcError(_complaint(error, where)) from None

    def held(self) -> list[tuple[Parameter, Span]]:
        """Every place in the state that belongs to a parameter."""
        return [
            (parameter, span)
            for parameter in self.parameters.values()
            for span in (parameter.span, parameter.low, *parameter.slots.values())
            if span is not None
        ]

    def inner_tensors(self) -> list[str]:
        """The tensors named here that need not be inputs or outputs."""
        gradients = (p.gradient.tensor for p in self.parameters.values() if p.gradient)
        prediction = self.objective.prediction if self.objective else None
        names = (*self.exchange.tensors, *gradients, self.denominator, prediction)
        return [name for name in dict.fromkeys(names) if name is not None]


_READER = pydantic.TypeAdapter(Manifest)


def _complaint(error: pydantic.ValidationError, where: str) -> str:
    fault = error.errors()[0]
    keys, given = [repr(key) for key in fault["loc"] if isinstance(key, str)], fault["input"]
    if fault["type"] == "missing":
        return f"{', '.join([where, *keys[:-1]])} lacks the key {keys[-1]}"
    place = ", ".join([where, *keys])
    if fault["type"] in ("dict_type", "dataclass_type"):
        return f"{place} must be a table of keys and values, not {type(given).__name__}"
    return f"{place} cannot be {given!r}"
