"""Converting or compiling one model of a suite, and measuring what comes out."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from ampc.api.result import execute, files_of
from ampc.data.dataset import Dataset
from ampc.data.feeds import Feeds
from ampc.passes.measurement import Measurement
from ampc.regress.baseline import Counts, Snapshot
from ampc.regress.suite import Entry, Training
from ampc.report.summary import Report
from ampc.step.step import Step
from ampc.support.errors import one_line
from ampc.trainer.trainer import Outcome, Trainer


@dataclass(frozen=True)
class Trial:
    snapshot: Snapshot
    report: Report
    faults: list[str]
    """What is wrong with the result whatever the baseline says."""


def run_trial(entry: Entry, device: str) -> Trial:
    """What is checked, sized and trained is the saved file, since that is what users get."""
    result = execute(entry.pipeline, entry.model)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="ampc-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        files = files_of(result, path)
        result.save(path)
        size, objection = sum(file.stat().st_size for file in files), _objection(path)
        # A step's metadata names its source, whose path differs from one checkout to the next.
        size -= sum(len(text.encode()) for text in result._context.model.metadata_props.values())
        if entry.training:
            outcomes = _train(Step.load(path), entry.training, device)
    report = result.report
    faults = [*_conversion_faults(entry, report), *_training_faults(outcomes)]
    if objection and not _objection(entry.model):
        faults.insert(0, f"ONNX's checker refuses the result: {objection}")
    kind = "step in" if entry.training else "conversion to"
    snapshot = Snapshot(
        settings=f"{kind} {report.dtype} at {report.level} for {report.target}",
        device=device,
        valid=not objection,
        size=size,
        casts=report.casts,
        ops=report.ops,
        fp32_causes=_fp32_causes(report),
        error=None if report.check is None else _rounded(_largest_error(report.check)),
        losses=[_rounded(outcome.loss) for outcome in outcomes] or None,
        skipped=sum(outcome.found_inf for outcome in outcomes) if outcomes else None,
    )
    return Trial(snapshot, report, faults)


def _objection(path: Path) -> str | None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def _train(step: Step, training: Training, device: str) -> list[Outcome]:
    dataset = Dataset(training.data, step.data_inputs, lambda _: None)
    trainer = Trainer(step, device, seed=training.seed)
    batches = _batches(dataset, dataset.fixed_batch or training.batch_size)
    return [trainer.step(batch) for batch in itertools.islice(batches, training.steps)]


def _batches(dataset: Dataset, size: int) -> Iterator[Feeds]:
    """In the order of the files, round and round: NumPy may shuffle otherwise in a new release."""
    rows = dataset.order(0, None)
    for start in itertools.cycle(range(0, len(rows), size)):
        yield dataset.take(rows[start : start + size])


def _conversion_faults(entry: Entry, report: Report) -> Iterator[str]:
    if report.outdated_by:
        yield f"its error is not known: {report.outdated_by!r} changed the model after 'measure'"
    elif report.check is None and any(call.name == "measure" for call in entry.pipeline.calls):
        yield "its error could not be measured; to accept that, set probe = false and no data"
    elif report.gradient is not None and not report.passed:
        yield f"its gradient is not within the tolerance of {report.gradient.tolerance:g}"
    elif report.check is not None and not report.passed:
        yield report.check.failure


def _training_faults(outcomes: list[Outcome]) -> Iterator[str]:
    for number, outcome in enumerate(outcomes, 1):
        if not math.isfinite(outcome.loss):
            yield f"the loss is {outcome.loss} at step {number}"
            return
    if outcomes and all(outcome.found_inf for outcome in outcomes):
        yield f"all {len(outcomes)} steps were skipped; raise 'steps' or lower 'init_loss_scaling'"


def _fp32_causes(report: Report) -> Counts:
    kept = Counter((r.op, r.cause) for r in report.nodes if r.precision == "float32" and r.cause)
    causes: Counts = {}
    for (op, cause), count in sorted(kept.items()):
        causes.setdefault(op, {})[cause] = count
    return causes


def _largest_error(check: Measurement) -> float:
    """Not that of the worst output for its tolerance, which the least change may make another."""
    held_out = check.validation.outputs if check.validation else []
    return max((found.error for found in (*check.outputs, *held_out)), default=0.0)


def _rounded(figure: float) -> float:
    return float(f"{figure:.5g}")
