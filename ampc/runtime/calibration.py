"""Running the original model once over its data, for its ranges and for outputs to compare with."""

from __future__ import annotations

import copy
import itertools
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.decoding.feeds import next_step, synthetic_prompts
from ampc.data.decoding.roles import Decoder, find_decoder
from ampc.data.synthetic.probe import synthetic_batches
from ampc.graph.query import nodes
from ampc.graph.shapes.seen import volume
from ampc.runtime.compare import OutputError
from ampc.runtime.coverage import Tally
from ampc.runtime.criterion import Criterion
from ampc.runtime.devices import Device
from ampc.runtime.emulate import DITHER, emulated
from ampc.runtime.runner import Feeds, Runner, runnable
from ampc.runtime.session import RunError
from ampc.runtime.trace import Trace, Tracer
from ampc.support.errors import AmpcError

_IN_MEMORY = 16 * 2**20
_ON_DISK = 4 * 2**30
_DITHERS = (1.0, 0.93, 0.81, 0.67)  # the first is true rounding; none can cause an overflow
_PROBE_SECONDS = 60  # made-up inputs may never meet a Loop's condition
_STEPS = 4
_PROMPTS_WITH_STEPS = 8  # each step is one more batch for the search to check


class Baseline:
    """A model's ranges on some batches, and the first 4 GB of those with its outputs, on disk."""

    def __init__(self, model: ir.Model, device: Device, synthetic: bool) -> None:
        self.model = model
        self.device = device
        self.synthetic = synthetic
        self.peaks: dict[str, float] = {}
        self.batches_seen = 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Those of the largest batch of data or the first probe; for a decoder, of a step."""
        self.tally = Tally(model)
        self.made_up: set[str] = set()
        """The tensors that only added, synthetic batches reached."""
        self.criterion = Criterion()
        self._owner: Baseline | None = None
        self._time_limit = time_limit(model) if synthetic else None
        self._offsets: list[int] = []
        """The given batches come first, and then those that were made from them."""
        self.batches_kept = 0
        """Of those that were given, not counting a decoder's steps or any that were made up."""
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, feeds: Feeds, trace: Trace, keep: bool) -> bool:
        """Returns whether the batch counts: one without a finite output does not."""
        if keep and not self.tally.admits(feeds, trace):
            return False
        self.batches_seen += 1
        if not (self.synthetic and self.shapes) and not self.tally.steps:
            self.shapes = max(self.shapes, trace.shapes, key=volume)
        self._measure(feeds, trace)
        if keep and self._has_room():
            self._keep(feeds, trace, self.batches_kept)
            self.batches_kept += 1
        return True

    def add_step(self, feeds: Feeds, trace: Trace, keep: bool) -> None:
        """Most runs of a decoder are steps, so theirs are the sizes to go by."""
        self.shapes = max(self.shapes if self.tally.steps else {}, trace.shapes, key=volume)
        self._measure(feeds, trace)
        if not keep or self._has_room():
            self.tally.steps += 1
            if keep:
                self._keep(feeds, trace, len(self))

    def add_made_up(self, feeds: Feeds, trace: Trace, keep: bool) -> None:
        """A batch for nodes that the others did not run. It changes no range that they measured."""
        reached = self.tally.idle - trace.idle
        self.made_up |= reached
        self.peaks |= {name: peak for name, peak in trace.peaks.items() if name in reached}
        self.tally.add(feeds, trace)
        if keep:
            self.tally.made_up_batches += 1
            self._keep(feeds, trace, len(self))

    def _measure(self, feeds: Feeds, trace: Trace) -> None:
        for name, peak in trace.peaks.items():
            self.peaks[name] = max(peak, self.peaks.get(name, 0.0))
        self.tally.add(feeds, trace)

    def _has_room(self) -> bool:
        return self._spool.seek(0, 2) < _ON_DISK

    def _keep(self, feeds: Feeds, trace: Trace, index: int) -> None:
        self._offsets.insert(index, self._spool.seek(0, 2))
        pickle.dump((dict(feeds), trace.outputs), self._spool, pickle.HIGHEST_PROTOCOL)

    def given(self) -> Iterator[Feeds]:
        return (self.batch(index)[0] for index in range(self.batches_kept))

    def batch(self, index: int) -> tuple[Feeds, dict[str, Any]]:
        self._spool.seek(self._offsets[index])
        found: tuple[Feeds, dict[str, Any]] = pickle.load(self._spool)  # written just above
        return found

    def judged_by(self, criterion: Criterion) -> Baseline:
        """The same batches and outputs, with another idea of what is right."""
        self.tally.require_evidence(criterion.ignored)
        if criterion.metric is not None and len(self):
            feeds, expected = self.batch(0)
            criterion.metric.require_an_error(expected, feeds, criterion.limit)
        view = copy.copy(self)
        view.criterion, view._owner = criterion, self  # the spool is closed with its owner
        return view

    def weights(self, index: int) -> dict[str, float]:
        """What the L2 norm of each output's change counts for in ``worst``, on this batch."""
        return self.criterion.weights(self.batch(index)[1])

    def errors(self, candidate: ir.Model) -> list[list[OutputError]]:
        """Per batch, how far ``candidate`` is from the original under true rounding."""
        runner = Runner(candidate, self.device)
        return self.criterion.pooled([self._compare(runner, i, {}) for i in range(len(self))])

    def worst(self, errors: list[OutputError]) -> float:
        """All outputs' errors as one number, to hold to the criterion's ``limit``."""
        return self.criterion.worst(errors)

    def unlucky_error(self, candidate: ir.Model, indices: Iterable[int], enough: float) -> float:
        """The worst error over several draws of the rounding, or the first one above ``enough``.

        Where a model amplifies one rounding, a single run can be far luckier than the next input.
        """
        draws: list[Feeds] = [{}]
        if self.device.emulates:
            model = emulated(candidate, self.device.target, dithered=True)
            draws = [{DITHER: np.array(d, np.float32)} for d in _DITHERS]
        else:
            model = runnable(candidate, self.device)
        runner, worst = Runner(model, self.device, prepared=True), 0.0
        pools = self.criterion.tolerances and self.criterion.pools(self.batch(0)[1])
        groups = [list(range(len(self)))] if pools else [[index] for index in indices]
        for draw, group in itertools.product(draws, groups):
            batches = self.criterion.pooled([self._compare(runner, i, draw) for i in group])
            worst = max(worst, *map(self.worst, batches))
            if worst > enough:
                break
        return worst

    def _compare(self, runner: Runner, index: int, extra: Feeds) -> list[OutputError]:
        feeds, expected = self.batch(index)
        try:
            actual = runner.run({**feeds, **extra}, self._time_limit)
        except RunError as error:  # an overflow can become an impossible shape or index
            return self.criterion.failure(expected, str(error))
        return self.criterion.compare(expected, actual, feeds)


class CannotRun(Exception):
    """The model cannot be checked here, which is no reason not to convert it."""


def record_baseline(
    model: ir.Model,
    batches: Iterable[Feeds] | None,
    device: Device,
    progress: Callable[[str], None],
    keep_outputs: bool = True,
    explore: Callable[[Baseline, Tracer], None] = lambda *_: None,
) -> Baseline:
    """With no ``batches``, uses the first synthetic inputs on which the model behaves."""
    try:
        tracer = Tracer(model, device.for_reference())
    except RunError as error:
        for _ in batches or ():  # bad data is an error all the same
            pass
        raise CannotRun(str(error)) from error
    decoder = find_decoder(model)

    def add(baseline: Baseline, feeds: Feeds, trace: Trace) -> None:
        counts = baseline.add(feeds, trace, keep_outputs)
        if decoder and counts and baseline.batches_seen <= _PROMPTS_WITH_STEPS:
            for step in _steps(decoder, tracer, baseline, feeds, trace):
                baseline.add_step(*step, keep_outputs)

    if batches is not None:
        baseline = Baseline(model, device, synthetic=False)
        for number, feeds in enumerate(batches, 1):
            if number % 50 == 0:
                progress(f"calibrating on batch {number}")
            add(baseline, feeds, tracer.run(feeds))
        baseline.tally.require_evidence(())
        explore(baseline, tracer)
        return baseline
    failure = "its inputs are of a kind that cannot be made up"
    for attempt in synthetic_prompts(model, decoder) if decoder else synthetic_batches(model):
        try:
            traces = [tracer.run(feeds, time_limit(model)) for feeds in attempt]
        except RunError as error:
            failure = str(error)
            continue
        if any(is_not_finite(output) for trace in traces for output in trace.outputs.values()):
            failure = "its outputs are not finite on them"
            continue
        baseline = Baseline(model, device, synthetic=True)
        for feeds, trace in zip(attempt, traces, strict=True):
            add(baseline, feeds, trace)
        explore(baseline, tracer)
        return baseline
    raise CannotRun(f"no valid synthetic input was found ({failure})")


def _steps(
    decoder: Decoder, tracer: Tracer, baseline: Baseline, feeds: Feeds, trace: Trace
) -> Iterator[tuple[Feeds, Trace]]:
    """Those that follow a prompt, as far as the model takes them: it may be out of positions."""
    limit = time_limit(baseline.model)
    for _ in range(_STEPS):
        try:
            feeds = next_step(decoder, feeds, trace.outputs)
            trace = tracer.run(feeds, limit)
        except AmpcError as error:
            baseline.tally.step_failure = str(error)
            return
        if any(map(is_not_finite, trace.outputs.values())):
            baseline.tally.step_failure = "the outputs are not finite"
            return
        yield feeds, trace


def time_limit(model: ir.Model) -> float | None:
    return _PROBE_SECONDS if any(node.op_type == "Loop" for node in nodes(model.graph)) else None


def is_not_finite(output: Any) -> bool:
    """Some minus infinities are left alone: log-probabilities and masks hold them on purpose."""
    is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return is_float and output.size > 0 and not -np.inf < output.max() < np.inf
