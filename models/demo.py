"""Compiles the sample training graph, and trains it on handwritten digits in fp16 and in fp32."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ampc
from models import samples

CREDIT = """\
Data: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), from the
UCI Machine Learning Repository, as shipped with scikit-learn."""
EPOCHS, BATCH, GOAL = 30, 32, 0.95


@dataclass(frozen=True)
class Score:
    accuracy: float
    loss: float
    skipped: int
    loss_scale: float


def split_digits() -> list[np.ndarray]:
    """Training and held-out images, then their labels."""
    images, labels = load_digits(return_X_y=True)
    pixels = (images / 16).astype(np.float32)
    return train_test_split(pixels, labels, test_size=0.25, random_state=0, stratify=labels)


def train(level: str) -> tuple[Score, ampc.Trainer]:
    images, held_out_images, labels, held_out_labels = split_digits()
    optimizer = ampc.optim.Momentum(learning_rate=0.1, momentum=0.9)
    amp = ampc.decorate(optimizer, level=level, dtype="float16")
    trainer = ampc.Trainer(amp.minimize(samples.digits(), loss="loss"))

    random, outcomes, batches = np.random.default_rng(0), [], len(images) // BATCH
    for _ in range(EPOCHS):
        for rows in random.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            outcomes.append(trainer.step({"x": images[rows], "labels": labels[rows]}))

    weights = trainer.parameters()
    hidden = np.maximum(held_out_images @ weights["fc1.weight"] + weights["fc1.bias"], 0)
    guesses = (hidden @ weights["fc2.weight"] + weights["fc2.bias"]).argmax(axis=1)
    score = Score(
        accuracy=float(np.mean(guesses == held_out_labels)),
        loss=float(np.mean([outcome.loss for outcome in outcomes[-batches:]])),
        skipped=sum(outcome.found_inf for outcome in outcomes),
        loss_scale=outcomes[-1].loss_scale,
    )
    return score, trainer


def main() -> int:
    print(f"Training models/digits.onnx, an MLP with its own backward pass, for {EPOCHS} epochs.\n")
    print("run        held-out accuracy   final loss   loss scale   skipped steps")
    accuracies = []
    for title, level in (("fp16 (O1)", "O1"), ("fp32 (O0)", "O0")):
        score, trainer = train(level)
        accuracies.append(score.accuracy)
        print(
            f"{title}  {score.accuracy:17.1%}   {score.loss:10.5f}   {score.loss_scale:10.0f}   "
            f"{score.skipped:13}",
            flush=True,
        )
    if trainer.device == "cpu":
        print("\nThere is no usable GPU, so fp16 rounding was emulated on the CPU.")
    else:
        print("\nBoth ran on the GPU.")
    print(CREDIT)
    return int(min(accuracies) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
