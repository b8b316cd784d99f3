"""Running the original model beyond its data: on other branches, rows and magnitudes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ampc.data.feeds import Feeds
from ampc.data.synthetic.branches import other_paths
from ampc.data.synthetic.magnitudes import Magnitude, other_magnitudes
from ampc.data.synthetic.rows import sweep_of
from ampc.data.synthetic.scales import was_trained_on
from ampc.graph.tensors import largest, smallest_normal
from ampc.precision.ranges import Extremes, MagnitudeProbe, Ranges
from ampc.runtime.calibration import Baseline, is_not_finite, time_limit
from ampc.runtime.coverage import Rows
from ampc.runtime.session import RunError
from ampc.runtime.trace import Trace, Tracer

_MOST_PATHS = 32
_MOST_IN_VAIN = 8  # runs that end, and reach nothing new; one that fails tends to fail early
_SHARE_OF_THE_TIME_LIMIT = 0.1  # these runs are extras, and several may never end


@dataclass
class Explorer:
    """Is called with a baseline once it is recorded, while its tracer is still open."""

    dtype: ir.DataType
    keep_outputs: bool
    guesses: bool
    """Whether to try other magnitudes if there is no data."""
    _rows: Extremes | None = None
    _magnitudes: list[MagnitudeProbe] = field(default_factory=list)

    def __call__(self, baseline: Baseline, tracer: Tracer) -> None:
        if baseline.tally.first is None:
            return
        base = dict(baseline.tally.first)
        runs = _Runs(baseline, tracer, self.dtype)
        runs.cover_branches(base, self.keep_outputs)
        if self.dtype == ir.DataType.FLOAT16:  # bf16 has the range of fp32
            self._rows = runs.sweep_rows(base)
            guesses = self.guesses and baseline.synthetic
            for magnitude in other_magnitudes(baseline.model, base) if guesses else ():
                if found := tuple(runs.at_each_level(magnitude, base)):
                    is_foreign = was_trained_on(baseline.model, baseline.peaks, found[0].peaks)
                    is_likely = magnitude.is_likely and not is_foreign
                    probe = (magnitude.inputs, magnitude.description, is_likely)
                    self._magnitudes.append(MagnitudeProbe(*probe, found))

    def ranges(self, baseline: Baseline, headroom: float) -> Ranges:
        return Ranges(
            baseline.peaks,
            baseline.batches_seen,
            baseline.synthetic,
            headroom,
            baseline.tally.idle,
            frozenset(baseline.made_up),
            self._rows,
            tuple(self._magnitudes),
        )


class _Runs:
    def __init__(self, baseline: Baseline, tracer: Tracer, dtype: ir.DataType) -> None:
        self._baseline, self._tracer, self._dtype = baseline, tracer, dtype
        limit = time_limit(baseline.model)
        self._time_limit = limit and limit * _SHARE_OF_THE_TIME_LIMIT

    def cover_branches(self, base: Feeds, keep_outputs: bool) -> None:
        tally = self._baseline.tally
        if not (unrun := tally.unrun(tally.idle)):
            return
        in_vain = 0
        for feeds in itertools.islice(other_paths(self._baseline.model, base), _MOST_PATHS):
            if (trace := self._trace(feeds)) is None:
                continue
            if (left := tally.unrun(tally.idle & trace.idle)) == unrun:
                in_vain += 1
            else:
                self._baseline.add_made_up(feeds, trace, keep_outputs)
            if not (unrun := left) or in_vain == _MOST_IN_VAIN:
                break

    def sweep_rows(self, base: Feeds) -> Extremes | None:
        sweep = sweep_of(self._baseline.model, base)
        peaks: dict[str, float] = {}
        done = 0
        for feeds in sweep.feeds(base):
            if (trace := self._trace(feeds)) is None:
                break
            done += 1
            peaks |= {name: p for name, p in trace.peaks.items() if p > peaks.get(name, 0)}
            if self._time_limit:  # the work of a Loop is not known
                break
        for name, ids in sweep.ids.items():
            self._baseline.tally.rows[name] = Rows(min(done * base[name].size, len(ids)), len(ids))
        return self._extremes(peaks) if done else None

    def at_each_level(self, magnitude: Magnitude, base: Feeds) -> Iterator[Extremes]:
        """Nothing, if the original does not take such inputs either."""
        for level in magnitude.levels:
            if (trace := self._trace(magnitude.feeds(base, level))) is None:
                return
            yield (found := self._extremes(trace.peaks, level))
            if not found.at_risk(self._dtype):
                return

    def _extremes(self, peaks: dict[str, float], level: float = 0.0) -> Extremes:
        """What is out of range on any input, such as a mask, is the other rules' matter."""
        usual = self._baseline.peaks
        least, most = smallest_normal(self._dtype), largest(self._dtype)
        fitting = (name for name in peaks if not 0 < usual.get(name, 0) < least)
        beyond = {name: peak for name, peak in peaks.items() if usual.get(name, 0) > most}
        return Extremes({n: peaks[n] for n in fitting if n not in beyond}, level, beyond)

    def _trace(self, feeds: Feeds) -> Trace | None:
        try:
            trace = self._tracer.run(feeds, self._time_limit)
        except RunError:
            return None
        return None if any(map(is_not_finite, trace.outputs.values())) else trace
