"""What a check exercised, and so what "within the tolerance" speaks of. It loads no runtime."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import ancestors, element_type, name_of, nodes, op_name, operands, results
from ampc.graph.tensors import FLOAT, FLOATS, LOW, Array
from ampc.support.errors import AmpcError, listing

if TYPE_CHECKING:
    from ampc.runtime.trace import Trace

_CHOICES = ("ArgMax", "ArgMin", "TopK")


@dataclass(frozen=True)
class InputRange:
    least: float | None
    """With ``greatest``, the ends of its finite numbers. None if it held none."""
    greatest: float | None
    shape: tuple[int, ...]
    """The largest size of each axis."""


@dataclass(frozen=True)
class Rows:
    """Of the table that an input indexes: how many were run to see whether a tensor overflows."""

    tried: int
    total: int


@dataclass(frozen=True)
class Reach:
    """Whether every 16-bit tensor stays in range with these inputs at another magnitude."""

    inputs: tuple[str, ...]
    description: str
    holds: bool
    level: float
    """The largest input at which they were seen to; for near silence, the least peak."""


@dataclass(frozen=True)
class Coverage:
    nodes: int = 0
    """The original's nodes that compute floats, as opposed to moving them."""
    unrun: tuple[str, ...] = ()
    """Those that never ran on a value."""
    made_up_batches: int = 0
    """Synthetic ones that were checked too, to run nodes that the others did not."""
    inputs: dict[str, InputRange] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    magnitudes: tuple[Reach, ...] = ()
    not_finite: dict[str, float] = field(default_factory=dict)
    """The share of each output that is NaN or infinite in the original, where there is any."""
    chosen_among_nan: tuple[str, ...] = ()
    """Integer outputs, such as an ArgMax's, whose scores hold NaN in the original."""
    void_batches: int = 0
    """Those left out, since the original gave nothing finite on them."""
    steps: int = 0
    """A decoder's further runs that were checked, each on the cache from the one before."""
    step_failure: str | None = None
    """Why a decoder has none."""

    def caveats(self) -> Iterator[str]:
        """What the data did not prove, as sentences."""
        if count := self.void_batches:
            yield (
                f"the original model gives nothing finite on {count} batch{'es' * (count > 1)} "
                "of the data; that proves nothing, and was left out"
            )
        if self.step_failure:
            yield (
                f"the cache could not be fed back ({self.step_failure}); "
                "give data that has a filled cache, to cover the steps after the first"
            )
        if self.not_finite:
            parts = ", ".join(f"{100 * s:.3g}% of {name!r}" for name, s in self.not_finite.items())
            yield f"the original model is not finite in {parts}; those values prove nothing"
        if self.chosen_among_nan:
            names = listing(self.chosen_among_nan)
            yield f"the original model chooses {names} among NaN; those values prove nothing"


class Tally:
    """Adds up a ``Coverage`` over the original model's runs."""

    def __init__(self, model: ir.Model) -> None:
        self.idle: frozenset[str] = frozenset()
        self.first: Mapping[str, Any] | None = None
        """The first batch that counted, from which others can be made."""
        self.made_up_batches = 0
        self.steps = 0
        self.step_failure: str | None = None
        self.rows: dict[str, Rows] = {}
        self._computing = [
            (name_of(node), names)
            for node in nodes(model.graph)
            if op_name(node) not in ops.NO_ARITHMETIC and (names := _float_results(node))
        ]
        self._scores = {name_of(value): _scores_behind(value) for value in model.graph.outputs}
        self._inputs: dict[str, InputRange] = {}
        self._entries: Counter[str] = Counter()
        self._not_finite: Counter[str] = Counter()
        self._among_nan: dict[str, None] = {}
        self._void_batches = 0
        self._suspects: dict[str, None] = {}

    def admits(self, feeds: Mapping[str, Any], trace: Trace) -> bool:
        """Whether the outputs hold anything to compare with. It counts those that do not."""
        counts = {name: _count(output) for name, output in trace.outputs.items()}
        among_nan = [name for name in counts if not trace.nan.isdisjoint(self._scores[name])]
        if any(bad for _, bad in counts.values()):
            for name, array in feeds.items():
                self._suspects |= {name: None} if _count(array)[1] else {}
            if all(bad == size or name in among_nan for name, (size, bad) in counts.items()):
                self._void_batches += 1
                return False
        for name, (size, bad) in counts.items():
            self._entries[name] += size
            self._not_finite[name] += bad
        self._among_nan |= dict.fromkeys(among_nan)
        return True

    def add(self, feeds: Mapping[str, Any], trace: Trace) -> None:
        self.idle = trace.idle if self.first is None else self.idle & trace.idle
        self.first = dict(feeds) if self.first is None else self.first
        for name, array in feeds.items():
            if isinstance(array, np.ndarray):
                self._inputs[name] = _widened(self._inputs.get(name), array)

    def unrun(self, idle: frozenset[str]) -> tuple[str, ...]:
        return tuple(node for node, names in self._computing if idle.issuperset(names))

    def require_evidence(self, ignored: Collection[str]) -> None:
        judged = [name for name in self._scores if name not in ignored]
        has_fault = self._void_batches or any(self._not_finite[name] for name in judged)
        if has_fault and all(self._not_finite[name] == self._entries[name] for name in judged):
            cause = f"; NaN or infinity is in {listing(self._suspects)}" if self._suspects else ""
            raise AmpcError(
                f"the original model gives nothing finite on this data, which proves nothing{cause}"
            )

    def coverage(self, ignored: Collection[str]) -> Coverage:
        faults = {
            name: bad for name, bad in self._not_finite.items() if bad and name not in ignored
        }
        return Coverage(
            nodes=len(self._computing),
            unrun=self.unrun(self.idle),
            made_up_batches=self.made_up_batches,
            inputs=dict(self._inputs),
            rows=dict(self.rows),
            not_finite={name: bad / self._entries[name] for name, bad in faults.items()},
            chosen_among_nan=tuple(name for name in self._among_nan if name not in ignored),
            void_batches=self._void_batches,
            steps=self.steps,
            step_failure=None if self.steps else self.step_failure,
        )


def _float_results(node: ir.Node) -> list[str]:
    tensors = (value for value in results(node) if type(value.type) is ir.TensorType)
    return [name_of(value) for value in tensors if element_type(value) in (FLOAT, *LOW)]


def _scores_behind(output: ir.Value) -> set[str]:
    behind = ancestors([output], stop=lambda value: element_type(value) in FLOATS)
    return {name_of(operands(node)[0]) for node in behind if op_name(node) in _CHOICES}


def _count(item: Any) -> tuple[int, int]:
    """The entries, and those that prove nothing. Masks hold some minus infinities on purpose."""
    if isinstance(item, list | dict):
        parts = [_count(part) for part in (item.values() if isinstance(item, dict) else item)]
        return sum(size for size, _ in parts), sum(bad for _, bad in parts)
    array = np.asarray([] if item is None else item)
    if array.dtype.kind != "f" or (finite := np.isfinite(array)).all():
        return array.size, 0
    return array.size, int(np.count_nonzero(~(array < np.inf))) if finite.any() else array.size


def _widened(known: InputRange | None, array: Array) -> InputRange:
    ends: list[float] = []
    if array.dtype.kind in "fiub":
        numbers = array[np.isfinite(array)] if array.dtype.kind == "f" else array
        ends = [float(numbers.min()), float(numbers.max())] if numbers.size else []
    shape = array.shape
    if known is not None:
        ends += (end for end in (known.least, known.greatest) if end is not None)
        shape = tuple(map(max, shape, known.shape)) if len(shape) == len(known.shape) else shape
    return InputRange(min(ends, default=None), max(ends, default=None), shape)
