"""The words that choose a type, a level, a target and so on, in the spellings people use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ampc.support.errors import AmpcError, did_you_mean, require_number

DTYPES = ("float16", "bfloat16")
LEVELS = ("O0", "OD", "O1", "O2")
PLACEMENTS = ("optimal", "follow", "promote")
TARGETS = ("cuda", "webgpu", "tensorrt", "onnx")
DEVICES = ("auto", "cuda", "webgpu", "cpu")
DEFAULT_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}

_DTYPE_ALIASES = {"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"}
_FLOAT32_ALIASES = dict.fromkeys(("fp32", "f32", "float"), "float32")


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


def choose_dtype(word: Any, or_float32: bool = False) -> str:
    name = getattr(word, "__name__", word)  # numpy.float16 and the like
    if or_float32:
        return choose("dtype", name, (*DTYPES, "float32"), _DTYPE_ALIASES | _FLOAT32_ALIASES)
    return choose("dtype", name, DTYPES, _DTYPE_ALIASES)


def choose_device(word: Any) -> str:
    return choose("device", word, DEVICES, {"gpu": "cuda"})


def default_target(device: str) -> str:
    """The target where none is named: the one whose kernels the device runs, or else cuda."""
    name = choose_device(device)
    return name if name in TARGETS else "cuda"


def tolerance_for(dtype: str, given: float | None) -> float:
    if given is None:
        return DEFAULT_TOLERANCE[dtype]
    require_number("tolerance", given, lambda number: number > 0, "a number above 0")
    return float(given)


@dataclass(frozen=True)
class Settings:
    """What every pass of a pipeline agrees on."""

    dtype: str = "float16"
    level: str = "O2"
    target: str = "cuda"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", choose_dtype(self.dtype))
        object.__setattr__(self, "level", choose("level", self.level, LEVELS))
        object.__setattr__(self, "target", choose("target", self.target, TARGETS))
