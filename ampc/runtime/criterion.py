"""What it means for a model's outputs to be right: which count, on what scale, and how closely."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import name_of, op_name, operands, subgraphs
from ampc.graph.tensors import is_constant
from ampc.runtime import compare
from ampc.runtime.compare import OutputError
from ampc.runtime.metric import Metric
from ampc.support.errors import AmpcError
from ampc.support.options.precision import Tolerances
from ampc.support.patterns import select
from ampc.support.settings import DEFAULT_TOLERANCE, tolerance_for

Outputs = Mapping[str, Any]

_TAKES_A_PART = ops.PICKS | {"Split"}
_KEEPS_PROBABILITIES = ops.REARRANGES | _TAKES_A_PART | ops.named(
    """AveragePool Cast DepthToSpace GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean
    Resize TopK Upsample"""
)  # fmt: skip


@dataclass(frozen=True)
class Criterion:
    limit: float = DEFAULT_TOLERANCE["float16"]
    """For the metric, and for each float output that has no tolerance of its own."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """By the output's name."""
    ignored: tuple[str, ...] = ()
    probabilities: frozenset[str] = frozenset()
    metric: Metric | None = None
    """It speaks for all outputs that have no tolerance of their own."""

    @classmethod
    def of(cls, model: ir.Model, dtype: str, options: Tolerances) -> Criterion:
        """Resolves the user's globs. An output's own name outranks them, and then the first."""
        names = [name_of(value) for value in model.graph.outputs]
        ignored = select(options.ignore_outputs, names, "ignore_outputs", "output")
        if ignored and ignored.issuperset(names) and options.metric is None:
            raise AmpcError("ignore_outputs leaves no output to compare")
        own: dict[str, float] = {}
        for pattern in sorted(options.tolerances, key=lambda pattern: pattern not in names):
            for name in select([pattern], names, "tolerances", "output") - ignored:
                own.setdefault(name, options.tolerances[pattern])
        return cls(
            tolerance_for(dtype, options.tolerance),
            own,
            tuple(name for name in names if name in ignored),
            frozenset(name_of(v) for v in model.graph.outputs if _may_all_be_near_zero(v)),
            None if options.metric is None else Metric.of(options.metric),
        )

    def compare(self, expected: Outputs, actual: Outputs, feeds: Outputs) -> list[OutputError]:
        """One batch's errors, for the outputs that count."""
        errors = []
        for name, wanted in expected.items():
            if name in self.ignored:
                continue
            if self.metric is None or name in self.tolerances:
                limit, is_probability = self._limit_of(name, wanted), name in self.probabilities
                errors.append(
                    compare.compare_output(
                        name, wanted, actual[name], limit, is_probability=is_probability
                    )
                )
            elif compare.is_finite(wanted) and not compare.is_finite(actual[name]):
                # A metric that takes an argmax or a threshold would hide this.
                errors.append(OutputError(name, math.inf, compare.NOT_FINITE, None, self.limit))
        if self.metric is not None and not any(e.problem == compare.NOT_FINITE for e in errors):
            errors.append(self.metric.judge(expected, actual, feeds, self.limit))
        return errors

    def failure(self, expected: Outputs, problem: str) -> list[OutputError]:
        """The errors of a batch on which the model did not run."""
        names = [name for name in expected if name not in self.ignored] or list(expected)
        return [OutputError(name, math.inf, problem, None, self.limit) for name in names]

    def worst(self, errors: Iterable[OutputError]) -> float:
        """One number, which is at most ``limit`` just when each output is within its tolerance."""
        scaled = (e.error if e.tolerance == self.limit else e.used * self.limit for e in errors)
        return max(scaled, default=0.0)

    def pools(self, expected: Outputs) -> bool:
        """Whether some error is a share of all batches' entries, which no single batch shows."""
        return any(
            share and not compare.holds_floats(expected[name])
            for name, share in self.tolerances.items()
        )

    def pooled(self, batches: list[list[OutputError]]) -> list[list[OutputError]]:
        """Give each batch in which entries differ the share that differs in all the data."""
        shares = {}
        for name, column in compare.by_output(batches).items():
            if all(found.scale == "mismatch" and not found.problem for found in column):
                differing = round(sum(found.error * found.entries for found in column))
                shares[name] = differing / max(sum(found.entries for found in column), 1)
        return [
            [replace(e, error=shares[e.name]) if e.error and e.name in shares else e for e in batch]
            for batch in batches
        ]

    def weights(self, expected: Outputs) -> dict[str, float]:
        """For each float tensor that counts, the factor from its L2 error to ``worst``.

        Under a metric they are a guess: that it grows with each output's relative error.
        """
        found = {}
        for name, wanted in expected.items():
            is_float = isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f"
            if is_float and name not in self.ignored:
                size = compare.norm(wanted[np.isfinite(wanted)]) or 1.0
                if name in self.probabilities:
                    size = compare.probability_size(wanted) or size
                own = max(self._limit_of(name, wanted), float(np.finfo(np.float32).eps))
                found[name] = self.limit / (own * size)
        return found

    def _limit_of(self, name: str, wanted: Any) -> float:
        return self.tolerances.get(name, self.limit if compare.holds_floats(wanted) else 0.0)


def _may_all_be_near_zero(output: ir.Value) -> bool:
    """Whether it holds probabilities that need not add up to one."""
    pending, seen, found = [(output, False)], set(), False
    while pending:
        item = value, is_part = pending.pop()
        if item in seen or is_constant(value):
            continue
        seen.add(item)
        if (node := value.producer()) is None:
            return False
        op = op_name(node)
        if op in ("Sigmoid", "HardSigmoid") or (op == "Softmax" and is_part):
            found = True
        elif op in _KEEPS_PROBABILITIES:
            pending.append((operands(node)[0], is_part or op in _TAKES_A_PART))
        elif op in ("Concat", "Max", "Min", "Mean", "Mul", "Where"):
            sources = operands(node)[op == "Where" :]
            if op == "Mul" and any(map(is_constant, sources)):  # scaled, it is something else
                return False
            pending += [(source, is_part) for source in sources]
        elif op == "If":
            pending += [(body.outputs[value.index() or 0], is_part) for body in subgraphs(node)]
        else:
            return False
    return found
