"""What ``ampc train`` does around its loop: checking files, showing progress, and summing up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress

from ampc.api.trainer import Trainer, export_dtype
from ampc.cli.app import BAD_INPUT, INTERNAL_ERROR, INTERRUPTED
from ampc.cli.common import print_json
from ampc.data.dataset import Dataset
from ampc.graph.io.load import SOURCES
from ampc.report.terminal import console, say, show_warnings
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.support.files import check_outputs, write_text, writing
from ampc.trainer.export import check_exportable
from ampc.trainer.loop import Loop, checkpoint_in, sole_use_of
from ampc.trainer.ranks import Ranks
from ampc.trainer.run_log import RunLog
from ampc.trainer.run_settings import RunSettings

_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Files:
    step: Path
    data: list[Path]
    eval_data: list[Path]
    config: Path | None
    source: Path | None
    checkpoint: Path | None
    export: Path | None
    log: Path | None
    report: Path | None


def train(
    files: Files,
    settings: RunSettings,
    ranks: Ranks,
    device: str,
    target: str | None,
    dtype: str | None,
    as_json: bool,
) -> int:
    """Returns the exit status."""
    with contextlib.ExitStack() as held:
        return _train(files, settings, ranks, device, target, dtype, as_json, held)


def _train(
    files: Files,
    settings: RunSettings,
    ranks: Ranks,
    device: str,
    target: str | None,
    dtype: str | None,
    as_json: bool,
    held: contextlib.ExitStack,
) -> int:
    @functools.cache
    def note(text: str) -> None:
        show_warnings([text] if ranks.leads else [])

    with ranks.together():
        for flag, given, needs, has in (
            ("--export-dtype", dtype, "--export", files.export),
            ("--source", files.source, "--export", files.export),
            ("--eval-every", settings.eval_every, "--eval-data", files.eval_data),
        ):
            if given and not has:
                raise AmpcError(f"{flag} needs {needs}")
        dtype, step = export_dtype(dtype), Step.load(files.step)
        data = Dataset(files.data, step.data_inputs, note)
        held_out = Dataset(files.eval_data, step.data_inputs, note) if files.eval_data else None
        checkpoint = files.checkpoint and checkpoint_in(files.checkpoint)
        if ranks.leads:
            if files.export:
                check_exportable(step, files.source)
            read = [*step.model.meta[SOURCES], *data.files, *(held_out.files if held_out else ())]
            written = [checkpoint, files.export, files.log, files.report]
            _check_writable(list(filter(None, written)), list(filter(None, [*read, files.config])))
            if files.checkpoint:
                held.enter_context(sole_use_of(files.checkpoint))
    trainer = Trainer(step, device, seed=settings.seed or 0, comm=ranks.comm, target=target)
    loop = Loop(
        trainer, step, data, held_out, settings, checkpoint=checkpoint, ranks=ranks, note=note
    )
    with ranks.together():
        log = RunLog(files.log if ranks.leads else None, loop.resumed_at)
    if not ranks.leads:
        loop.run(log, lambda: None)
        return _status(loop)
    _announce(loop, step, as_json)
    with _progress(loop) as on_step:
        loop.run(log, on_step)
    if trainer.steps and not trainer.applied_steps and not loop.failure:
        note("every step was skipped while the loss scale came down; run more steps")
    exported = None if _status(loop) else files.export
    if exported:
        trainer.export(exported, dtype, data=(held_out or data).first_batch(loop.batch_size))
    if files.report:
        from ampc.report.html import training_page

        write_text(files.report, training_page(log.records, f"ampc train {files.step.name}"))
    _sum_up(loop, exported, as_json)
    return _status(loop)


def explain_failure(error: BaseException) -> int:
    """What one rank prints before it ends the job, and the job's exit status."""
    if isinstance(error, AmpcError | OSError):
        say(f"error: {error}", "red", stderr=True)
        return BAD_INPUT
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    traceback.print_exception(error)
    return INTERNAL_ERROR


def _status(loop: Loop) -> int:
    return 1 if loop.failure else 128 + loop.signal if loop.signal else 0


class _Untouched(Exception):
    """Leaves a ``writing`` block without keeping what it opened."""


def _check_writable(outputs: list[Path], inputs: list[Path]) -> None:
    """Find out before training, and not after it, that an output cannot be written."""
    check_outputs(outputs, inputs)
    for output in outputs:
        with contextlib.suppress(_Untouched), writing(output):
            raise _Untouched


def _announce(loop: Loop, step: Step, on_stderr: bool) -> None:
    trainer, manifest = loop.trainer, step.manifest
    precision = "float32" if manifest.level == "O0" else manifest.dtype
    where = trainer._device.title
    if trainer.emulated:
        where += f", emulating {manifest.dtype} rounding for the target {trainer.target}"
    ranks = f", over {loop.ranks.size} ranks" if loop.ranks.size > 1 else ""
    say(f"Training at {manifest.level} in {precision} on {where}", stderr=on_stderr)
    say(f"{loop.data.rows} rows in batches of {loop.batch_size}{ranks}", stderr=on_stderr)
    if loop.resumed_at:
        is_done = loop.resumed_at >= loop.last_step
        advice = "; raise --steps or --epochs to train further" if is_done else ""
        say(f"Resuming {loop.checkpoint} at step {loop.resumed_at}{advice}", stderr=on_stderr)


def _figures(loop: Loop) -> str:
    trainer, outcome = loop.trainer, loop.outcome
    if outcome is None:
        return ""
    rate = "" if outcome.learning_rate is None else f"  rate {outcome.learning_rate:.3g}"
    skips = trainer.steps - trainer.applied_steps
    return f"loss {outcome.loss:.4g}  scale {trainer.loss_scale:g}  skipped {skips}{rate}"


@contextlib.contextmanager
def _progress(loop: Loop) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; elsewhere a line now and then."""
    errors, trainer = console(stderr=True), loop.trainer
    if errors.is_terminal:
        columns = (
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        with progress.Progress(*columns, console=errors, transient=True) as bar:
            task = bar.add_task("", total=loop.last_step, completed=trainer.steps)
            yield lambda: bar.update(task, completed=trainer.steps, description=_figures(loop))
        return
    shown_at = time.monotonic()

    def show_line() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            say(f"step {trainer.steps}/{loop.last_step}  {_figures(loop)}", stderr=True)

    yield show_line


def _sum_up(loop: Loop, exported: Path | None, as_json: bool) -> None:
    trainer, evaluation = loop.trainer, loop.evaluation
    saved = loop.checkpoint if loop.checkpoint and loop.checkpoint.exists() else None
    if loop.failure:
        say(f"error: {loop.failure}", "red", stderr=True)
    elif loop.signal:
        advice = "run the same command to go on" if saved else "without --checkpoint it is lost"
        say(f"Interrupted after step {trainer.steps}; {advice}", stderr=True)
    if as_json:
        summary: dict[str, Any] = {
            "format": 1,
            "status": "diverged" if loop.failure else "interrupted" if loop.signal else "finished",
            "reason": loop.failure,
            "device": trainer.device,
            "target": trainer.target,
            "software_adapter": trainer._device.is_software,
            "emulated": trainer.emulated,
            "ranks": loop.ranks.size,
            "batch_size": loop.batch_size,
            "resumed_at": loop.resumed_at,
            "steps": trainer.steps,
            "skipped": trainer.steps - trainer.applied_steps,
            "epochs": loop.epoch,
            "loss": loop.outcome and loop.outcome.loss,
            "loss_scale": trainer.loss_scale,
            "learning_rate": loop.outcome and loop.outcome.learning_rate,
            "evaluation": evaluation and dataclasses.asdict(evaluation),
            "checkpoint": saved and str(saved),
            "export": exported and str(exported),
        }
        print_json(summary)
    elif not loop.failure:
        say(f"Step {trainer.steps}  {_figures(loop)}".strip())
        if evaluation:
            hits = "" if evaluation.accuracy is None else f"  accuracy {evaluation.accuracy:.2%}"
            say(f"Held out ({evaluation.rows} rows)  loss {evaluation.loss:.4g}{hits}")
        for path in filter(None, (saved if loop.outcome else None, exported)):
            say(f"Wrote {path}")
