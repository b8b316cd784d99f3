"""A user's own function from two models' outputs to an error."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampc.runtime.compare import OutputError, shape_problem
from ampc.support.errors import AmpcError, one_line
from ampc.support.scripts import load_function, split_reference

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class Metric:
    name: str
    source: Any
    """As the user gave it."""
    function: Callable[[Arrays, Arrays, Arrays], Any] = field(compare=False)

    @classmethod
    def of(cls, given: Any) -> Metric:
        """From a function, or from ``FILE.py:NAME``."""
        if callable(given):
            name = getattr(given, "__name__", "")
            return cls(name if name.isidentifier() else "metric", given, given)
        return cls(split_reference(os.fspath(given))[1], given, load_function(given, "metric"))

    def judge(self, expected: Arrays, actual: Arrays, feeds: Arrays, limit: float) -> OutputError:
        error, problem = self._call(expected, actual, feeds)
        return OutputError(f"{self.name}()", error, problem, None, limit, "metric")

    def require_an_error(self, expected: Arrays, feeds: Arrays, limit: float) -> None:
        """Refuse a score, such as an accuracy or a cosine, under which right outputs would fail."""
        error, problem = self._call(expected, expected, feeds)
        if error > limit:
            raise AmpcError(
                f"the metric {self.name!r} {problem or f'gives {error:.3g}'} for the reference "
                f"against itself, where the tolerance is {limit:g}; it must return an error, "
                "which is 0 for equal outputs"
            )

    def _call(self, expected: Arrays, actual: Arrays, feeds: Arrays) -> tuple[float, str | None]:
        try:
            result = self.function(dict(expected), dict(actual), dict(feeds))
        except Exception as error:
            # A metric need not foresee that a trial changes an output's shape.
            for name in expected.keys() & actual.keys():
                if problem := shape_problem(expected[name], actual[name]):
                    return math.inf, f"failed, since {name!r} {problem}"
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise AmpcError(f"the metric {self.name!r} failed: {cause}") from error
        number = np.asarray(result)
        if number.size != 1 or number.dtype.kind not in "fiu":
            kind = f"{number.size} numbers" if number.size != 1 else type(result).__name__
            raise AmpcError(f"the metric {self.name!r} must return one number, not {kind}")
        size = float(number.item())
        return (size, None) if math.isfinite(size) else (math.inf, f"gives {size}")
