"""The error and the warning that users see."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any


class AmpcError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2."""


class AmpcWarning(UserWarning):
    """Something worked, but perhaps not as the user meant."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause to append to a message: the closest valid names, or all of them if few."""
    spellings = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0.55)
    if close:
        return f"; did you mean {' or '.join(repr(spellings[match]) for match in close)}?"
    if 0 < len(spellings) <= 12:
        return f"; choose from {', '.join(spellings.values())}"
    return ""


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Quoted names, cut short after ``limit``."""
    items = list(names)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(repr, items[:limit])) + more


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's message, made fit to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def require_number(name: str, value: Any, holds: Callable[[float], bool], expected: str) -> None:
    """Refuse a setting that is not a finite number for which ``holds`` is true."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and holds(value)):
        raise AmpcError(f"{name} must be {expected}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise AmpcError(f"{name} must be a whole number of at least {least}, not {value!r}")
