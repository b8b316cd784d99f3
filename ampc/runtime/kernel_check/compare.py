"""Running each probe on a device and in the emulator, and judging whether they err alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ampc.graph.tensors import FLOAT, LOW_TYPES, Array, convert_array, step_at_one
from ampc.precision.op_lists import default_lists
from ampc.precision.sites import find_sites
from ampc.runtime.compare import relative_error
from ampc.runtime.devices import Device, resolve_device
from ampc.runtime.kernel_check.probes import PROBES, Probe
from ampc.runtime.runner import Runner
from ampc.runtime.session import RunError
from ampc.support.errors import AmpcError

FACTOR = 3
"""How far apart two errors may be. The order of a kernel's additions is not known exactly."""
_BROKEN_SHARE = 0.2


@dataclass(frozen=True)
class Outcome:
    """Of one run, against the same op in fp32 with its result rounded once."""

    error: float = 0.0
    """Relative L2, over the results that are finite in both."""
    broken: float = 0.0
    """The share of results that are finite in only one."""
    failure: str | None = None

    def __str__(self) -> str:
        return self.failure or f"{self.error:.1e}" + f", {self.broken:.0%} broken" * bool(
            self.broken
        )


@dataclass(frozen=True)
class Trial:
    op: str
    form: str
    dtype: str
    stimulus: str
    device: Outcome
    emulator: Outcome

    @property
    def agrees(self) -> bool:
        if self.device.failure or self.emulator.failure:
            return False
        least, most = sorted((self.device.broken, self.emulator.broken))
        if most > FACTOR * least + _BROKEN_SHARE:
            return False
        rounding = step_at_one(LOW_TYPES[self.dtype]) / 2
        least, most = sorted((self.device.error, self.emulator.error))
        return most <= FACTOR * max(least, rounding) or self.device.broken > _BROKEN_SHARE


@dataclass(frozen=True)
class KernelCheck:
    device: Device
    trials: list[Trial]
    not_probed: list[str]
    """Ops that the target may lower, and that have no probe."""

    @property
    def disagreements(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.agrees]


def real_device(word: str) -> Device:
    """The device of this name, or for ``auto`` the first GPU."""
    for target in ("cuda", "webgpu"):
        if not (device := resolve_device(word, target)).emulates:
            return device
    raise AmpcError(
        "checking kernels needs a GPU, or --device webgpu with a software adapter; "
        "'ampc doctor' says what this machine has"
    )


def check_kernels(device: Device, progress: Callable[[str], None] = lambda _: None) -> KernelCheck:
    """Every probe that ``device.target`` would lower, in each of its 16-bit types."""
    target, trials = device.target, list[Trial]()
    for dtype in target.low_types:
        done = set()
        for probe in PROBES:
            sites = find_sites(probe.model(FLOAT), LOW_TYPES[dtype], target).sites
            if (probe.op, probe.form) not in done and sites and not sites[0].obstacle:
                done.add((probe.op, probe.form))
                progress(probe.op)
                trials += _trials(probe, dtype, device)
    table = target.kernels.ops if target.kernels else {}
    lowered = {op for op in default_lists("float16") if "float16" in str(table.get(op))}
    return KernelCheck(device, trials, sorted(lowered - {probe.op for probe in PROBES}))


def _trials(probe: Probe, name: str, device: Device) -> Iterator[Trial]:
    dtype, cpu = LOW_TYPES[name], replace(device, name="cpu")
    exact = Runner(probe.model(FLOAT), cpu)
    runs = [_running(probe.model(dtype), where) for where in (device, cpu)]
    for stimulus, feeds in probe.stimuli(dtype):
        expected = exact.run(feeds)["y"].astype(np.float32)
        expected = np.where(np.isfinite(convert_array(expected, dtype)), expected, np.nan)
        real, emulated = (run(feeds, expected) for run in runs)
        yield Trial(probe.op, probe.form, name, stimulus, real, emulated)


def _running(model: ir.Model, device: Device) -> Callable[[dict[str, Array], Array], Outcome]:
    try:
        runner = Runner(model, device)
    except RunError as error:
        failure = Outcome(failure=str(error))
        return lambda feeds, expected: failure

    def run(feeds: dict[str, Array], expected: Array) -> Outcome:
        try:
            got = runner.run(feeds)["y"].astype(np.float32)
        except RunError as error:
            return Outcome(failure=str(error))
        if got.shape != expected.shape:
            return Outcome(failure=f"has shape {got.shape}, not {expected.shape}")
        is_finite, should_be = np.isfinite(got), np.isfinite(expected)
        both = is_finite & should_be
        broken = float(np.mean(is_finite != should_be))
        return Outcome(relative_error(expected[both], got[both]), broken)

    return run
