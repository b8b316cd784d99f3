"""What the user asks to be trained, and on which loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.step.manifest import Objective
from ampc.support.config import as_names, as_table
from ampc.support.errors import AmpcError, did_you_mean, require_count, require_number
from ampc.support.settings import choose
from ampc.training.importers.ort_import import Artifacts
from ampc.training.importers.roles import is_one_number
from ampc.training.losses import CROSS_ENTROPY, IGNORE_INDEX, KINDS, LABELS
from ampc.training.weights import Weights

DEFAULT_LOSS = "loss"


@dataclass
class Request:
    loss: str = DEFAULT_LOSS
    """A tensor's name, or ``KIND:OUTPUT``."""
    weights: Weights | None = None
    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    grad: Mapping[str, str] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    ignore_index: int | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.loss, str):
            raise AmpcError(f"loss must be a tensor's name or KIND:OUTPUT, not {self.loss!r}")
        self.train, self.freeze = as_names(self.train, "train"), as_names(self.freeze, "freeze")
        self.grad, self.state = _as_pairs(self.grad, "grad"), _as_pairs(self.state, "state")
        if self.ignore_index is not None:
            require_count("ignore_index", self.ignore_index, least=-(2**31))
            require_number("ignore_index", self.ignore_index, lambda x: x < 2**31, "below 2**31")
        require_number(
            "label_smoothing", self.label_smoothing, lambda x: 0 <= x <= 1, "from 0 to 1"
        )

    def resolve_loss(
        self, named: Mapping[str, ir.Value], artifacts: Artifacts | None
    ) -> tuple[ir.Value, Objective | None]:
        """The loss and None, or the prediction and the loss to build on it."""
        name, kind = self.loss, None
        if name == DEFAULT_LOSS and artifacts:
            name = artifacts.loss
        head, colon, tail = name.partition(":")
        if name not in named and colon and (head in KINDS or tail in named):
            name, kind = tail, choose("loss", head, KINDS)
        if name not in named:
            raise _unknown(name, kind, named)
        if kind != CROSS_ENTROPY and (self.ignore_index is not None or self.label_smoothing):
            raise AmpcError("ignore_index and label_smoothing need the loss cross_entropy:OUTPUT")
        if kind is None:
            return named[name], None
        if self.grad:
            raise AmpcError(f"the model's own gradients cannot be those of the added loss {kind}")
        if kind != CROSS_ENTROPY:
            return named[name], Objective(kind, name, LABELS)
        ignored = IGNORE_INDEX if self.ignore_index is None else int(self.ignore_index)
        return named[name], Objective(kind, name, LABELS, ignored, float(self.label_smoothing))


def _as_pairs(value: Any, what: str) -> dict[str, str]:
    pairs = as_table({} if value is None else value, what)
    if not all(isinstance(item, str) for pair in pairs.items() for item in pair):
        raise AmpcError(f"{what} must map names to names, not {value!r}")
    return pairs


def _unknown(name: str, kind: str | None, named: Mapping[str, ir.Value]) -> AmpcError:
    outputs = [known for known, value in named.items() if value.is_graph_output()]
    if name in KINDS:
        return AmpcError(f"the loss {name!r} needs an output to judge, as in {name}:{outputs[0]}")
    hints = (did_you_mean(name, outputs), did_you_mean(name, named))
    hint = next((hint for hint in hints if hint.endswith("?")), hints[0])
    if kind is None and not any(is_one_number(named[output]) for output in outputs):
        hint = f"; to add a loss, give {' or '.join(f'{k}:{outputs[0]}' for k in KINDS)}"
    return AmpcError(f"the model has no tensor {name!r} for the loss{hint}")
