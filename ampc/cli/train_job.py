"""What ``ampc train`` does around its loop: checking files, showing progress, and summing up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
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
from ampc.support.scripts import load_function, split_reference
from ampc.trainer import best
from ampc.trainer.export import check_exportable
from ampc.trainer.loop import Loop, checkpoint_in, sole_use_of
from ampc.trainer.ranks import Ranks
from ampc.trainer.run_log import RunLog
from ampc.trainer.run_settings import RunSettings
from ampc.trainer.trainer import Evaluation
from ampc.training.adapters.peft_files import adapter_files, require_adapters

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
    adapter: Path | None
    metric: str | None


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

    is_watched = settings.keep_best or settings.patience
    with ranks.together():
        for flag, given, needs, has in (
            ("--export-dtype", dtype, "--export", files.export),
            ("--source", files.source, "--export", files.export),
            ("--eval-every", settings.eval_every, "--eval-data", files.eval_data),
            ("--metric", files.metric, "--eval-data", files.eval_data),
            ("--keep-best", settings.keep_best, "--eval-data", files.eval_data),
            ("--patience", settings.patience, "--eval-data", files.eval_data),
            ("--monitor", settings.monitor, "--keep-best or --patience", is_watched),
        ):
            if given and not has:
                raise AmpcError(f"{flag} needs {needs}")
        dtype, step = export_dtype(dtype), Step.load(files.step)
        data = Dataset(files.data, step.data_inputs, note)
        held_out = Dataset(files.eval_data, step.data_inputs, note) if files.eval_data else None
        checkpoint = files.checkpoint and checkpoint_in(files.checkpoint)
        metric = load_function(files.metric, "metric") if files.metric else None
        best_file = _best_file(files, held) if settings.keep_best else None
        if files.adapter:
            require_adapters(step.manifest)
        if ranks.leads:
            if files.export:
                check_exportable(step, files.source)
            read = [*step.model.meta[SOURCES], *data.files, *(held_out.files if held_out else ())]
            read += [Path(split_reference(files.metric)[0])] if files.metric else []
            written = [checkpoint, best_file, files.export, files.log, files.report]
            written += adapter_files(files.adapter) if files.adapter else []
            _check_writable(list(filter(None, written)), list(filter(None, [*read, files.config])))
            if files.checkpoint:
                held.enter_context(sole_use_of(files.checkpoint))
    trainer = Trainer(
        step,
        device,
        seed=settings.seed or 0,
        comm=ranks.comm,
        target=target,
        cuda_graph=settings.cuda_graph,
    )
    loop = Loop(
        trainer,
        step,
        data,
        held_out,
        settings,
        checkpoint=checkpoint,
        ranks=ranks,
        note=note,
        best_file=best_file,
        metric=metric,
    )
    with ranks.together():
        log = RunLog(files.log if ranks.leads else None, loop.resumed_at)
    if not ranks.leads:
        loop.run(log, lambda: None)
        if not _status(loop):
            loop.restore_best()
        return _status(loop)
    _announce(loop, step, as_json)
    with _progress(loop) as on_step:
        loop.run(log, on_step)
    if trainer.steps and not trainer.applied_steps and not loop.failure:
        note("every step was skipped while the loss scale came down; run more steps")
    summary, lines = _summary(loop, files), list(_lines(loop, files))  # of the last weights
    if not _status(loop):
        loop.restore_best()
    exported = None if _status(loop) else files.export
    if files.adapter and not _status(loop):
        trainer.save_adapter(files.adapter)
    if exported:
        trainer.export(exported, dtype, data=(held_out or data).first_batch(loop.batch_size))
    if files.report:
        from ampc.report.html import training_page

        write_text(files.report, training_page(log.records, f"ampc train {files.step.name}"))
    _explain_ending(loop)
    if as_json:
        print_json(summary)
    elif not loop.failure:
        for line in lines:
            say(line)
    return _status(loop)


def _best_file(files: Files, held: contextlib.ExitStack) -> Path:
    folder = files.checkpoint or held.enter_context(tempfile.TemporaryDirectory(prefix="ampc-"))
    return Path(folder, best.FILE_NAME)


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


def _saved(loop: Loop) -> Path | None:
    return loop.checkpoint if loop.checkpoint and loop.checkpoint.exists() else None


def _explain_ending(loop: Loop) -> None:
    if loop.failure:
        say(f"error: {loop.failure}", "red", stderr=True)
    elif loop.signal:
        is_saved = _saved(loop) is not None
        advice = "run the same command to go on" if is_saved else "without --checkpoint it is lost"
        say(f"Interrupted after step {loop.trainer.steps}; {advice}", stderr=True)


def _summary(loop: Loop, files: Files) -> dict[str, Any]:
    trainer, outcome, found = loop.trainer, loop.outcome, loop.best if loop.is_watched else None
    exported, adapter = (None, None) if _status(loop) else (files.export, files.adapter)
    return {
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
        "loss": outcome and outcome.loss,
        "loss_scale": trainer.loss_scale,
        "learning_rate": outcome and outcome.learning_rate,
        "grad_norm": outcome and outcome.grad_norm,
        "evaluation": loop.evaluation and dataclasses.asdict(loop.evaluation),
        "best": found and {"monitor": found.monitor, "figure": found.figure, "step": found.step},
        "stopped_early": loop.has_given_up,
        "checkpoint": (saved := _saved(loop)) and str(saved),
        "export": exported and str(exported),
        "adapter": adapter and str(adapter),
    }


def _lines(loop: Loop, files: Files) -> Iterator[str]:
    yield f"Step {loop.trainer.steps}  {_figures(loop)}".strip()
    if loop.evaluation:
        yield f"Held out ({loop.evaluation.rows} rows)  {'  '.join(_measures(loop.evaluation))}"
    if (found := loop.best) and loop.has_given_up:
        yield f"Stopped early, after {found.misses} evaluations with no better {found.monitor}"
    if found and loop.is_watched and found.figure is not None:
        kept = ", whose weights are kept" if loop.settings.keep_best else ""
        yield f"Best {found.monitor} {found.figure:.4g}, at step {found.step}{kept}"
    results = () if _status(loop) else (files.export, files.adapter)
    for path in filter(None, (_saved(loop) if loop.outcome else None, *results)):
        yield f"Wrote {path}"


def _measures(evaluation: Evaluation) -> Iterator[str]:
    yield f"loss {evaluation.loss:.4g}"
    if evaluation.perplexity is not None:
        yield f"perplexity {evaluation.perplexity:.4g}"
    if evaluation.accuracy is not None:
        yield f"accuracy {evaluation.accuracy:.2%}"
    yield from (f"{name} {figure:.4g}" for name, figure in evaluation.metrics.items())
