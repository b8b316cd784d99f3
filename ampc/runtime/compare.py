"""How far one model's output is from another's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ampc.graph.tensors import Array

Scale = Literal["relative", "probability", "mismatch", "metric"]

NOT_FINITE = "is not finite where the reference is"

# Below this, a probability counts as zero. The CPU provider's own Sigmoid moves in steps of 3e-8.
_PROBABILITY_FLOOR = 1e-4


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    """On its ``scale``. Infinite if there is a ``problem``."""
    problem: str | None = None
    top1_agreement: float | None = None
    """The share of rows whose largest entry is the same one, for outputs that could be scores."""
    tolerance: float = 0.0
    scale: Scale = "relative"
    """Relative L2; the same in logarithms; the share of entries that differ; or the user's own."""
    entries: int = 0
    """How many values were compared."""
    spread: tuple[float, float] | None = None
    """The least and the median error, once those of several batches are merged."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def used(self) -> float:
        """The share of its tolerance that the error takes up."""
        if self.tolerance:
            return self.error / self.tolerance
        return math.inf if self.error else 0.0


def worst_first(errors: Iterable[OutputError]) -> list[OutputError]:
    return sorted(errors, key=lambda found: -found.used)


def by_output(batches: Iterable[list[OutputError]]) -> dict[str, list[OutputError]]:
    columns: dict[str, list[OutputError]] = {}
    for errors in batches:
        for found in errors:
            columns.setdefault(found.name, []).append(found)
    return columns


def over_batches(batches: list[list[OutputError]]) -> list[OutputError]:
    """Each output's worst error, with the spread of the others and the mean agreement."""
    merged = []
    for column in by_output(batches).values():
        worst, errors = worst_first(column)[0], [found.error for found in column]
        shares = [found.top1_agreement for found in column if found.top1_agreement is not None]
        has_spread = len(column) > 1 and worst.scale != "mismatch"
        merged.append(
            replace(
                worst,
                top1_agreement=statistics.fmean(shares) if shares else None,
                entries=sum(found.entries for found in column),
                spread=(min(errors), statistics.median(errors)) if has_spread else None,
            )
        )
    return merged


def compare_output(
    name: str, expected: Any, actual: Any, tolerance: float, *, is_probability: bool = False
) -> OutputError:
    """For an output without floats, ``tolerance`` is the share of its entries that may differ."""
    wanted, got = _leaves(expected), _leaves(actual)
    scale: Scale = "relative" if holds_floats(expected) else "mismatch"
    entries = sum(leaf.size for leaf in wanted)
    found = OutputError(name, math.inf, tolerance=tolerance, scale=scale, entries=entries)
    if problem := shape_problem(expected, actual):
        return replace(found, problem=problem)
    error, differing = 0.0, 0
    for want, have in zip(wanted, got, strict=True):
        if want.dtype.kind == "f" and have.dtype.kind == "f":
            error = max(error, relative_error(want, have))
        else:
            differing += int(np.count_nonzero(want != have))
    if differing and scale == "mismatch" and tolerance:
        return replace(found, error=differing / entries)
    if differing:
        return replace(found, problem=f"differs in {differing} of {entries} exact values")
    if error == math.inf:
        return replace(found, problem=NOT_FINITE)
    if is_probability and (size := probability_size(expected)):
        error = norm(np.subtract(actual, expected, dtype=np.float64)) / size
        found = replace(found, scale="probability")
    return replace(found, error=error, top1_agreement=_top1_agreement(expected, actual))


def probability_size(probabilities: Any) -> float | None:
    """If all are small, what to divide an L2 error by to get the relative one of their logarithms.

    A logit of -17 that is off by 0.1% moves its probability by 1.7%, and decides nothing.
    """
    if not isinstance(probabilities, np.ndarray) or probabilities.dtype.kind != "f":
        return None
    peak = float(probabilities.max(initial=0)) + _PROBABILITY_FLOOR
    if not peak < 1 / math.e:
        return None
    return norm(probabilities + _PROBABILITY_FLOOR) * -math.log(peak) or None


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
    return norm(difference) / (norm(expected) or 1.0)


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))


def shape_problem(expected: Any, actual: Any) -> str | None:
    wanted, got = _leaves(expected), _leaves(actual)
    if len(wanted) != len(got):
        return f"has {len(got)} tensors, not {len(wanted)}"
    pairs = ((want.shape, have.shape) for want, have in zip(wanted, got, strict=True))
    return next((f"has shape {have}, not {want}" for want, have in pairs if want != have), None)


def holds_floats(output: Any) -> bool:
    leaves = _leaves(output)
    return not leaves or any(leaf.dtype.kind == "f" for leaf in leaves)


def is_finite(output: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in _leaves(output) if leaf.dtype.kind == "f")


def _leaves(item: Any) -> list[Array]:
    """The tensors of a tensor, a sequence, a map or an empty optional."""
    if isinstance(item, Mapping):
        return [np.array(list(item)), np.array(list(item.values()))]
    if isinstance(item, list):
        return [leaf for part in item for leaf in _leaves(part)]
    return [] if item is None else [np.asarray(item)]


def _top1_agreement(expected: Any, actual: Any) -> float | None:
    could_be_scores = isinstance(expected, np.ndarray) and expected.dtype.kind == "f"
    if not could_be_scores or expected.ndim not in (2, 3) or expected.shape[-1] < 2:
        return None
    return float(np.mean(expected.argmax(-1) == actual.argmax(-1))) if expected.size else None
