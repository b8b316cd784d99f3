"""The training jobs that ampc and PyTorch both run, and the one way in which both are timed."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-4
MOMENTUM = 0.9
WARM_UP = 2


@dataclass(frozen=True)
class Workload:
    loss: str
    optimizer: str
    batch: tuple[int, ...]
    steps: int


WORKLOADS = {
    "mlp": Workload("cross_entropy:logits", "momentum", (256, 784), 100),
    "cnn": Workload("cross_entropy:logits", "momentum", (64, 3, 32, 32), 30),
    "minilm": Workload("mse:last_hidden_state", "momentum", (32, 128), 3),
    "distilgpt2": Workload("cross_entropy:logits", "adamw", (4, 64), 2),
}
EXPORTED = ("mlp", "cnn")
"""Written by torch_steps.py. The others are in the corpus."""


def batch(name: str, shape: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
    random, shape = np.random.default_rng(0), shape or WORKLOADS[name].batch
    if name in EXPORTED:
        x = random.standard_normal(shape, np.float32)
        return {"x": x, "labels": random.integers(0, 10, shape[0])}
    ids = random.integers(1000, 30_000, shape)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if name == "distilgpt2":
        return feeds | {"labels": np.roll(ids, -1, axis=1)}
    labels = random.standard_normal((*shape, 384), np.float32)
    return feeds | {"token_type_ids": np.zeros_like(ids), "labels": labels}


def time_steps(step: Callable[[], float], count: int) -> None:
    """Prints the median time and the first loss. Reading the loss makes a step wait for a GPU."""
    losses, times = [], []
    for _ in range(WARM_UP + count):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    print(json.dumps({"ms": 1e3 * statistics.median(times[WARM_UP:]), "loss": losses[0]}))
