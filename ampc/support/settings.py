"""The words that choose a type, a level, a target and so on, in the spellings people use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ampc.support.errors import AmpcError, did_you_mean

DTYPES = ("float16", "bfloat16")
LEVELS = ("O0", "OD", "O1", "O2")
PLACEMENTS = ("optimal", "follow", "promote")
TARGETS = ("cuda", "onnx")
DEVICES = ("auto", "cuda", "cpu")
DEFAULT_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}

_DTYPE_ALIASES = {"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"}


def choose(
    what: str, word: Any, choices: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The canonical spelling of ``word``, whatever its case."""
    spellings = {choice.lower(): choice for choice in choices}
    found = {**spellings, **(aliases or {})}.get(str(word).strip().lower())
    if found is None:
        hint = did_you_mean(str(word), spellings.values())
        raise AmpcError(f"unknown {what} {str(word)!r}{hint}")
    return found


@dataclass(frozen=True)
class Settings:
    """What every pass of a pipeline agrees on."""

    dtype: str = "float16"
    level: str = "O2"
    target: str = "cuda"

    def __post_init__(self) -> None:
        dtype = getattr(self.dtype, "__name__", self.dtype)  # numpy.float16 and the like
        object.__setattr__(self, "dtype", choose("dtype", dtype, DTYPES, _DTYPE_ALIASES))
        object.__setattr__(self, "level", choose("level", self.level, LEVELS))
        object.__setattr__(self, "target", choose("target", self.target, TARGETS))
