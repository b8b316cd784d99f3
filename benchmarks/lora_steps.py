"""usage: python -m benchmarks.lora_steps FOLDER STEP.onnx (train | judge)

train  prints each step's loss, and saves a checkpoint and the adapter beside the step
judge  prints the held-out loss before and after that training, and exports the model
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

import ampc
from benchmarks.lora_job import batches

_MOST_SKIPS = 16


def train(trainer: ampc.Trainer, folder: Path, step: Path) -> dict[str, object]:
    losses = []
    for batch in batches(folder):
        outcomes = (trainer.step(batch) for _ in range(_MOST_SKIPS))  # a skipped batch comes again
        losses.append(next(outcome.loss for outcome in outcomes if not outcome.found_inf))
    trainer.save(step.with_suffix(".checkpoint"))
    trainer.save_adapter(step.with_suffix(".adapter"))
    return {"losses": losses, "skipped": trainer.steps - trainer.applied_steps}


def judge(trainer: ampc.Trainer, folder: Path, step: Path) -> dict[str, object]:
    held_out = dict(np.load(folder / "held_out.npz"))
    before = trainer.evaluate(held_out).loss
    trainer.load(step.with_suffix(".checkpoint"))
    trainer.export(step.with_suffix(".trained.onnx"))
    return {"before": before, "after": trainer.evaluate(held_out).loss}


if __name__ == "__main__":
    folder, step, action = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    figures = {"train": train, "judge": judge}[action](ampc.Trainer(step, "cpu"), folder, step)
    print(json.dumps(figures))
