"""The settings of LoRA."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ampc.support.config import as_names, check_keys
from ampc.support.errors import require_count, require_number


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters: each target's result gains ``alpha / rank * dropout(x) @ A.T @ B.T``.

    ``targets`` are globs of module paths, or the ends of paths, such as ``q_proj``. With none,
    every product with a stored weight is adapted, except those that give the model's outputs.
    """

    rank: int = 8
    alpha: float = 16
    targets: Sequence[str] = ()
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_count("LoRA's rank", self.rank)
        require_number("LoRA's alpha", self.alpha, lambda x: 0 < x < math.inf, "above 0")
        require_number("LoRA's dropout", self.dropout, lambda x: 0 <= x < 1, "from 0 to below 1")
        object.__setattr__(self, "targets", as_names(self.targets, "LoRA's targets"))
        for name, plain in (("rank", int), ("alpha", float), ("dropout", float)):
            object.__setattr__(self, name, plain(getattr(self, name)))


def lora_table(value: Any, name: str) -> dict[str, Any]:
    """As a settings file holds it, from a ``LoRA``, such a table, or the targets alone."""
    if isinstance(value, Mapping):
        check_keys(value, [field.name for field in dataclasses.fields(LoRA)], name)
        value = LoRA(**value)
    return dataclasses.asdict(value if isinstance(value, LoRA) else LoRA(targets=value))
