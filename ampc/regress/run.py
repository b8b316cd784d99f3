"""Holding a suite to its baseline, or recording it anew."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ampc.data.feeds import data_files
from ampc.regress.baseline import Snapshot, baseline_text, read_baseline
from ampc.regress.compare import Change, compare
from ampc.regress.suite import Entry, Suite
from ampc.regress.trial import run_trial
from ampc.runtime.devices import Device, resolve_device
from ampc.support.errors import AmpcError, listing, one_line
from ampc.support.files import check_outputs, write_text
from ampc.support.patterns import select

PASSED, RECORDED, REGRESSED, NEW, BROKEN = "passed", "recorded", "regressed", "new", "broken"


@dataclass(frozen=True)
class Verdict:
    name: str
    status: str
    seconds: float
    snapshot: Snapshot | None = None
    faults: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.status in (PASSED, RECORDED)


@dataclass(frozen=True)
class SuiteRun:
    suite: Suite
    devices: dict[str, Device]
    """Where each entry was run."""
    verdicts: list[Verdict]
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)


def files_read(suite: Suite) -> list[Path]:
    named = [file for entry in suite.entries for file in entry.files]
    inside = [file for folder in named if folder.is_dir() for file in data_files(folder)]
    return [suite.path, *suite.plugins, *named, *inside]


def run_suite(
    suite: Suite,
    only: Sequence[str] = (),
    update: bool = False,
    on_verdict: Callable[[Verdict], None] = lambda _: None,
) -> SuiteRun:
    """``only`` are globs of names. An update leaves alone the baselines of broken results."""
    names = [entry.name for entry in suite.entries]
    chosen = select(only, names, "--only", "model of the suite") if only else set(names)
    devices = {entry.name: _device(entry) for entry in suite.entries if entry.name in chosen}
    check_outputs([suite.baseline], files_read(suite))
    recorded, verdicts = read_baseline(suite.baseline), []
    for entry in suite.entries:
        if entry.name in chosen:
            verdicts.append(
                _judge(entry, recorded.get(entry.name), devices[entry.name].name, update)
            )
            on_verdict(verdicts[-1])
    stale = [name for name in recorded if name not in names]
    if update:
        stale = stale if only else []
        _record(suite, [*names, *stale], recorded, verdicts)
    warnings = [f"the baseline has {listing(stale)}, which the suite no longer lists"]
    return SuiteRun(suite, devices, verdicts, warnings if stale else [])


def _device(entry: Entry) -> Device:
    settings = entry.pipeline.settings
    return resolve_device(entry.device, settings.target, settings.dtype)


def _judge(entry: Entry, old: Snapshot | None, device: str, update: bool) -> Verdict:
    started = time.perf_counter()
    try:
        trial = run_trial(entry, device)
    except Exception as error:  # whatever breaks one entry, the others are still to be judged
        cause = f"{type(error).__name__}: {one_line(error)}"
        fault = str(error) if isinstance(error, AmpcError) else cause
        return Verdict(entry.name, BROKEN, time.perf_counter() - started, faults=[fault])
    faults, changes = trial.faults, [] if old is None else compare(old, trial, entry.slack)
    if faults:
        status = BROKEN
    elif update:
        status = RECORDED
    elif old is None:
        status, faults = NEW, ["it has no baseline; record one with --update"]
    else:
        status = REGRESSED if any(change.fails for change in changes) else PASSED
    seconds = time.perf_counter() - started
    return Verdict(
        entry.name, status, seconds, trial.snapshot, faults, changes, trial.report.warnings
    )


def _record(
    suite: Suite, names: list[str], recorded: Mapping[str, Snapshot], verdicts: list[Verdict]
) -> None:
    fresh = {v.name: v.snapshot for v in verdicts if v.status == RECORDED and v.snapshot}
    if fresh:
        known = {**recorded, **fresh}
        kept = {name: known[name] for name in names if name in known}
        write_text(suite.baseline, baseline_text(kept))
