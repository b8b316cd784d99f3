"""How a result differs from its baseline, and which differences are regressions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ampc.regress.baseline import Snapshot
from ampc.regress.suite import Slack
from ampc.regress.trial import Trial
from ampc.report.summary import NodeRow

_ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8}
_KNOCK_ON = {"placement", "training"}  # causes that follow from what other nodes do
_LEAST_LOSS = 0.1  # of the curve's largest: noise does not shrink as fast as the loss does


@dataclass(frozen=True)
class Change:
    what: str
    baseline: str
    now: str
    why: str = ""
    fails: bool = True

    def __str__(self) -> str:
        return f"{self.what}: {self.baseline} -> {self.now}" + f" ({self.why})" * bool(self.why)


def compare(old: Snapshot, trial: Trial, slack: Slack) -> list[Change]:
    """Causes come before their effects: settings, then ops, then what was measured."""
    new = trial.snapshot
    return [
        *_conditions(old, new),
        *_ops(old, trial, slack),
        *_size(old, new, slack),
        *_error(old, new, slack, _ROUNDING[trial.report.dtype]),
        *_curve(old, new, slack),
    ]


def _conditions(old: Snapshot, new: Snapshot) -> Iterator[Change]:
    if old.settings != new.settings:
        yield Change("settings", old.settings, new.settings)
    if old.device != new.device:
        yield Change("device", old.device, new.device, fails=False)
    if old.valid != new.valid:
        words = {True: "valid", False: "invalid"}
        yield Change("ONNX's checker", words[old.valid], words[new.valid], fails=old.valid)


def _ops(old: Snapshot, trial: Trial, slack: Slack) -> Iterator[Change]:
    """A move either way fails: an op that is newly in 16 bits may be a safeguard that was lost."""
    new, found = trial.snapshot, []
    for op in sorted({*old.ops, *new.ops}):
        before, after = Counter(old.ops.get(op, {})), Counter(new.ops.get(op, {}))
        if before != after:
            moved = max((after - before).total(), (before - after).total())
            row = _witness(op, after - before, old, trial)
            why = f"{row.name} is {row.precision} for {row.cause}: {row.detail}" if row else ""
            released = _causes(old, op) - _causes(new, op)
            was = f"it was float32 for {' and '.join(released)}" if released else ""
            told = "; ".join(filter(None, (why, was)))
            change = Change(op, _counts(before), _counts(after), told, moved > slack.ops)
            follows = not ({*released, *([row.cause] if row else [])} - _KNOCK_ON)
            found.append((follows, change))
    yield from (change for _, change in sorted(found, key=lambda pair: pair[0]))
    if old.casts != new.casts:
        fails = abs(new.casts - old.casts) > slack.ops
        yield Change("casts", str(old.casts), str(new.casts), fails=fails)


def _causes(snapshot: Snapshot, op: str) -> Counter[str]:
    return Counter(snapshot.fp32_causes.get(op, {}))


def _witness(op: str, gained: Counter[str], old: Snapshot, trial: Trial) -> NodeRow | None:
    """A node of a precision that grew; in fp32, one whose cause grew too."""
    grown = _causes(trial.snapshot, op) - _causes(old, op)
    rows = (
        row
        for row in trial.report.nodes
        if row.op == op and row.cause and row.precision in gained
        if row.precision != "float32" or row.cause in grown
    )
    return min(rows, key=lambda row: row.cause in _KNOCK_ON, default=None)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def _size(old: Snapshot, new: Snapshot, slack: Slack) -> Iterator[Change]:
    if abs(new.size - old.size) > slack.size * old.size:
        grew = new.size > old.size
        why = f"it may grow by {100 * slack.size:g}%" if grew else "smaller"
        yield Change("size", f"{old.size:,} bytes", f"{new.size:,} bytes", why, grew)


def _error(old: Snapshot, new: Snapshot, slack: Slack, rounding: float) -> Iterator[Change]:
    if old.error is None or new.error is None:
        if old.error != new.error:
            before, now = ("unchecked" if e is None else f"{e:.3g}" for e in (old.error, new.error))
            yield Change("error", before, now, fails=new.error is None)
        return
    room = slack.error * max(old.error, rounding)
    if not abs(new.error - old.error) <= room:
        fell = new.error < old.error
        why = "smaller" if fell else f"it may reach {old.error + room:.3g}"
        yield Change("error", f"{old.error:.3g}", f"{new.error:.3g}", why, not fell)


def _curve(old: Snapshot, new: Snapshot, slack: Slack) -> Iterator[Change]:
    before, after = old.losses or [], new.losses or []
    if len(before) != len(after):
        yield Change("steps", str(len(before)), str(len(after)))
    if abs((new.skipped or 0) - (old.skipped or 0)) > slack.skipped:
        yield Change("skipped steps", str(old.skipped or 0), str(new.skipped or 0))
    least = _LEAST_LOSS * max(map(abs, before), default=0)
    apart = [
        (number, was, now)
        for number, (was, now) in enumerate(zip(before, after, strict=False), 1)
        if not abs(now - was) <= slack.loss * max(abs(was), least)
    ]
    if apart:
        number, was, now = apart[0]
        why = f"{len(apart)} of {len(after)} steps are off by more than {100 * slack.loss:g}%"
        yield Change(f"loss at step {number}", f"{was:g}", f"{now:g}", why)
