"""How far one model's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampc.graph.tensors import Array


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    """Relative L2. Infinite if there is a ``problem``."""
    problem: str | None = None
    top1_agreement: float | None = None
    """The share of rows whose largest entry is the same one, for outputs that could be scores."""


def worst_error(errors: Iterable[OutputError]) -> float:
    return max((found.error for found in errors), default=0.0)


def compare_outputs(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[OutputError]:
    return [_compare(name, wanted, actual[name]) for name, wanted in expected.items()]


def over_batches(batches: list[list[OutputError]]) -> list[OutputError]:
    """Each output's worst error, and its mean agreement."""
    merged = []
    for column in zip(*batches, strict=True):
        worst = max(column, key=lambda found: found.error)
        shares = [found.top1_agreement for found in column if found.top1_agreement is not None]
        agreement = sum(shares) / len(shares) if shares else None
        merged.append(OutputError(worst.name, worst.error, worst.problem, agreement))
    return merged


def relative_error(expected: Array, actual: Array) -> float:
    """Where ``expected`` is infinite or NaN, ``actual`` must be the same. Absolute against zero."""
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return math.inf
        expected, actual = expected[finite], actual[finite]
    if not np.isfinite(actual).all():
        return math.inf
    difference = np.subtract(actual, expected, dtype=np.float64)
    return _norm(difference) / (_norm(expected) or 1.0)


def _norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


def _leaves(item: Any) -> list[Array]:
    """The tensors of a tensor, a sequence, a map or an empty optional."""
    if isinstance(item, Mapping):
        return [np.array(list(item)), np.array(list(item.values()))]
    if isinstance(item, list):
        return [leaf for part in item for leaf in _leaves(part)]
    return [] if item is None else [np.asarray(item)]


def _compare(name: str, expected: Any, actual: Any) -> OutputError:
    wanted, got = _leaves(expected), _leaves(actual)
    if len(wanted) != len(got):
        return OutputError(name, math.inf, f"has {len(got)} tensors, not {len(wanted)}")
    worst = 0.0
    for want, have in zip(wanted, got, strict=True):
        if want.shape != have.shape:
            return OutputError(name, math.inf, f"has shape {have.shape}, not {want.shape}")
        if want.dtype.kind == "f" and have.dtype.kind == "f":
            worst = max(worst, relative_error(want, have))
        elif count := int(np.count_nonzero(want != have)):
            return OutputError(name, math.inf, f"differs in {count} of {want.size} exact values")
    problem = "is not finite where the reference is" if worst == math.inf else None
    return OutputError(name, worst, problem, _top1_agreement(expected, actual))


def _top1_agreement(expected: Any, actual: Any) -> float | None:
    could_be_scores = isinstance(expected, np.ndarray) and expected.dtype.kind == "f"
    if not could_be_scores or expected.ndim not in (2, 3) or expected.shape[-1] < 2:
        return None
    return float(np.mean(expected.argmax(-1) == actual.argmax(-1))) if expected.size else None
