"""The loop of ``ampc train``: epochs, evaluation, checkpoints, and knowing when to stop."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ampc.data.dataset import Dataset
from ampc.data.feeds import Note
from ampc.graph.tensors import Array
from ampc.step.checkpoint import FILE_NAME
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.support.files import signals_deferred
from ampc.trainer.batches import Batches
from ampc.trainer.best import Best, figure_of
from ampc.trainer.labels import check_labels
from ampc.trainer.overflow import reason_to_stop
from ampc.trainer.prediction import Metric
from ampc.trainer.ranks import Ranks
from ampc.trainer.run_log import RunLog
from ampc.trainer.run_settings import RunSettings
from ampc.trainer.trainer import Evaluation, Outcome, Trainer
from ampc.training.scaling import FLOOR

_NOTES_KEY = "train"
_LOCK_NAME = ".lock"


def checkpoint_in(folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise AmpcError(f"--checkpoint takes a folder, and {folder} is a file")
    return folder / FILE_NAME


@contextlib.contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Keep other runs out of a checkpoint folder. The system ends the lock with its process."""
    lock = filelock.FileLock(folder / _LOCK_NAME)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise AmpcError(
            f"another run is using the checkpoint folder {folder}; "
            "stop that run, or choose another folder"
        ) from None
    except OSError as error:
        raise AmpcError(f"cannot write {folder / FILE_NAME}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


class Loop:
    """One run. Making it resumes from ``checkpoint``, if that exists. All ranks go in step.

    With ``keep_best``, the state of the best evaluation is saved as ``best_file``.
    """

    def __init__(
        self,
        trainer: Trainer,
        step: Step,
        data: Dataset,
        held_out: Dataset | None,
        settings: RunSettings,
        *,
        checkpoint: Path | None,
        ranks: Ranks,
        note: Note,
        best_file: Path | None = None,
        metric: Metric | None = None,
    ) -> None:
        self.trainer, self.data, self.held_out = trainer, data, held_out
        self.checkpoint, self.ranks = checkpoint, ranks
        self.epoch = self.row = 0
        self.outcome: Outcome | None = None
        self.evaluation: Evaluation | None = None
        self.failure: str | None = None
        """Why the run could not go on."""
        self.signal: int | None = None
        self.best_file, self.metric = best_file, metric
        self.best: Best | None = None
        if checkpoint is not None and ranks.from_leader(checkpoint.exists()):
            settings = self._resume(checkpoint, settings, note)
        self.resumed_at = trainer.steps
        with ranks.together():
            settings = settings.batched(data.fixed_batch, ranks.size)
            self.batch_size = settings.batch_size or 0
            self.last_step = self._last_step(settings)
            if schedule := settings.chosen_schedule(step, self.last_step):
                trainer.schedule = schedule
                if settings.schedule and hasattr(schedule, "total_steps"):
                    settings = dataclasses.replace(settings, total_steps=schedule.total_steps)
            self.settings = dataclasses.replace(settings, shuffle=settings.shuffle is not False)
            if warning := self._idle_steps():
                note(warning)
            for dataset in filter(None, (data, held_out)):
                _check(dataset, step, note)
        self.is_watched = held_out is not None and bool(settings.keep_best or settings.patience)
        if held_out is not None and self.is_watched:
            self._watch(Best(settings.monitor or "loss", held_out.digest()), note)
        if (metric or settings.monitor) and trainer.steps < self.last_step:
            self._rehearse()

    def _watch(self, fresh: Best, note: Note) -> None:
        old, file = self.best, self.best_file
        if old is not None and (old.monitor, old.data) != (fresh.monitor, fresh.data):
            note("the held-out data or the monitor has changed, so the best so far is forgotten")
            old = None
        if old and self.settings.keep_best and not self.ranks.from_leader(self._holds(file, old)):
            note(f"the weights of step {old.step}, the best so far, were not kept")
            old = None
        self.best = old or fresh

    @staticmethod
    def _holds(file: Path | None, best: Best) -> bool:
        return best.step is None or (best.is_kept and file is not None and file.exists())

    def _rehearse(self) -> None:
        """Find out now, not after an epoch, that a metric fails or the monitor names nothing."""
        result = self._evaluate(whole=self.metric is not None)
        if result is not None and self.settings.monitor:
            figure_of(result, self.settings.monitor)

    @property
    def has_given_up(self) -> bool:
        patience = self.settings.patience
        return self.best is not None and patience is not None and self.best.misses >= patience

    def _resume(self, checkpoint: Path, settings: RunSettings, note: Note) -> RunSettings:
        place = self.trainer.load(checkpoint).get(_NOTES_KEY)
        if settings.seed not in (None, self.trainer.seed):
            note(f"keeping the seed of the run that is resumed, {self.trainer.seed}")
        if place is None:  # saved by a loop of the user's own
            return settings
        self.epoch = place["epoch"]
        self.best = Best(**place["best"]) if place.get("best") else None
        if place["rows"] != self.data.rows or place["row"] >= self.data.usable_rows:
            note(f"the data has {self.data.rows} rows and had {place['rows']}; its epoch restarts")
        elif place.get("data", self._digest) != self._digest:
            note(
                f"{self.data.label} is not the data of the run that is resumed; its epoch restarts"
            )
        else:
            self.row = place["row"] - place["row"] % (self.data.fixed_batch or 1)
        return settings.resuming(place["settings"])

    @functools.cached_property
    def _digest(self) -> str:
        return self.data.digest()

    def _idle_steps(self) -> str | None:
        """A warning, if the run is to end with steps that can change nothing."""
        trainer, schedule = self.trainer, self.trainer.schedule
        left = range(trainer.applied_steps, trainer.applied_steps + self.last_step - trainer.steps)
        if not left:
            return None
        if schedule is not None and schedule(0) > 0 and schedule(left[-1]) == 0:
            idle = len(left) - bisect.bisect_left(left, True, key=lambda n: schedule(n) == 0)
            return (
                f"the schedule ends at a learning rate of 0, so {idle} of the {len(left)} steps to "
                "come will change nothing; give --schedule to fit it to this run, or --total-steps"
            )
        if self.resumed_at and trainer.learning_rate == 0:
            return "the run resumes at a learning rate of 0, which changes nothing; give --lr"
        return None

    def _last_step(self, settings: RunSettings) -> int:
        """Steps and epochs count from the start of the run, not from where it resumes."""
        if settings.steps is not None and settings.epochs is None:
            return settings.steps
        rows, epochs_left = self.data.usable_rows, (settings.epochs or 1) - self.epoch
        in_this_epoch = -(-(rows - self.row) // self.batch_size)
        left = in_this_epoch + (epochs_left - 1) * -(-rows // self.batch_size)
        last = self.trainer.steps + (left if epochs_left > 0 else 0)
        return last if settings.steps is None else min(last, settings.steps)

    def run(self, log: RunLog, on_step: Callable[[], None]) -> None:
        trainer, order, stuck_steps = self.trainer, None, 0
        with signals_deferred() as caught:
            while not self._is_over and not (self.signal or self.failure):
                if order is None or self.row == 0:
                    seed = trainer.seed if self.settings.shuffle else None
                    order = self.data.order(self.epoch, seed)
                rows = order[self.row : self.row + self.batch_size]
                scale = trainer.loss_scale
                outcome = self._step(rows, log)
                is_stuck = outcome.found_inf and (scale <= FLOOR or trainer.stop_update)
                stuck_steps = stuck_steps + 1 if is_stuck else 0
                if reason := reason_to_stop(outcome.loss, scale, stuck_steps):
                    self.failure = self._explain(reason, rows)
                    break
                is_best = False
                if self._evaluation_is_due() and (result := self._evaluate()):
                    is_best = self._judge(result)
                    log.add(step=trainer.steps, **_logged(result))
                on_step()
                self.signal = next(filter(None, self.ranks.gather(max(caught, default=0))), None)
                is_last = self.signal or self._is_over
                if is_last or is_best or trainer.steps % self.settings.checkpoint_every == 0:
                    self._save()
            caught.clear()  # the run has stopped, which is all that they ask
        if self.outcome is None and (result := self._evaluate()) and self._judge(result):
            self._save()

    @property
    def _is_over(self) -> bool:
        return self.trainer.steps >= self.last_step or self.has_given_up

    def _judge(self, result: Evaluation) -> bool:
        """Returns whether these weights were kept as the best. The checkpoint must then say so."""
        self.evaluation = result
        if (
            self.best is None
            or not self.is_watched
            or not self.best.take(result, self.trainer.steps)
        ):
            return False
        self.best.is_kept = self.best_file is not None and not self.trainer.diagnose([])
        if self.best_file is not None and self.best.is_kept:
            self.trainer.save(self.best_file)
        return self.best.is_kept

    def restore_best(self) -> None:
        """Give the Trainer the best weights, for export. The run's own checkpoint stays."""
        if self.best_file is not None and self.best is not None and self.best.is_kept:
            self.trainer.load(self.best_file)

    def _step(self, rows: Array, log: RunLog) -> Outcome:
        scale = self.trainer.loss_scale
        self.outcome = outcome = self.trainer.step(self._batches(rows))
        log.add(
            step=self.trainer.steps,
            epoch=self.epoch + 1,
            loss=outcome.loss,
            loss_scale=scale,
            skipped=outcome.found_inf,
            learning_rate=outcome.learning_rate,
            grad_norm=outcome.grad_norm,
        )
        self.row += len(rows)
        if self.row >= self.data.usable_rows:
            self.epoch, self.row = self.epoch + 1, 0
        return outcome

    @property
    def _piece_count(self) -> int:
        if self.data.fixed_batch:
            return self.batch_size // self.data.fixed_batch
        return self.ranks.size * (self.settings.micro_batches or 1)

    def _batches(self, rows: Array) -> Batches:
        """This rank's micro-batches: none, if a last batch has fewer rows than there are ranks."""
        if self._piece_count == self.ranks.size == 1:
            return self.data.take(rows)
        pieces = self.data.pieces(rows, self._piece_count)
        return map(self.data.take, pieces[self.ranks.rank :: self.ranks.size])

    def _evaluation_is_due(self) -> bool:
        steps, every = self.trainer.steps, self.settings.eval_every
        return steps == self.last_step or (steps % every == 0 if every else self.row == 0)

    def _evaluate(self, whole: bool = True) -> Evaluation | None:
        if (data := self.held_out) is None:
            return None
        size = -(-self.batch_size // self._piece_count)
        pieces = data.pieces(data.order(0, None), -(-data.usable_rows // size))
        own = (pieces if whole else pieces[:1])[self.ranks.rank :: self.ranks.size]
        return self.trainer.evaluate(
            map(data.take, own), use_fp16_test=self.settings.use_fp16_test, metric=self.metric
        )

    def _explain(self, reason: str, rows: Array) -> str:
        findings = self.ranks.gather(self.trainer.diagnose(self._batches(rows)))
        found = next(filter(None, findings), "no node overflows when the batch is run again")
        return f"stopped at step {self.trainer.steps}: {reason}; {found}"

    def _save(self) -> None:
        # An update can overflow a weight although its gradient was finite.
        if spoilt := self.trainer.diagnose([]):
            self.failure = f"stopped at step {self.trainer.steps}: {spoilt}"
        elif self.checkpoint is not None:
            place = {
                "epoch": self.epoch,
                "row": self.row,
                "rows": self.data.rows,
                "data": self._digest,
                **({"best": dataclasses.asdict(self.best)} if self.best else {}),
            }
            notes = {_NOTES_KEY: {**place, "settings": self.settings.remembered()}}
            self.trainer.save(self.checkpoint, notes)


def _logged(result: Evaluation) -> dict[str, float | None]:
    figures = {"eval_loss": result.loss, "eval_accuracy": result.accuracy}
    if result.perplexity is not None:
        figures["eval_perplexity"] = result.perplexity
    return figures | {f"eval_metric_{name}": figure for name, figure in result.metrics.items()}


def _check(data: Dataset, step: Step, note: Note) -> None:
    """Say now what would otherwise show only when its row comes up."""
    if left_out := data.rows - data.usable_rows:
        note(
            f"the step takes exactly {data.fixed_batch} rows at a time, so each pass over "
            f"{data.label} leaves out {left_out} of its {data.rows} rows"
        )
    if objective := step.manifest.objective:
        for labels in data.arrays(objective.labels):
            for start in range(0, len(labels), 4096):  # they may be larger than memory
                check_labels(labels[start : start + 4096], objective)
