"""The fine-tune that ampc and peft are both given."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

REPO = "HuggingFaceTB/SmolLM2-135M"
RANK, ALPHA, TARGETS = 8, 16, ("q_proj", "v_proj")
RATE, STEPS, ROWS, LENGTH = 1e-3, 10, 2, 32

_GOODS = ("lemons", "nails", "candles", "maps", "towels", "spoons", "ropes", "beans")
_TOWNS = ("Lisbon", "Oslo", "Quito", "Perth", "Dakar", "Kyoto", "Turin", "Denver")


def orders(count: int, seed: int) -> Iterator[str]:
    """Sentences that are each followed by their content in JSON, a form that is soon learnt."""
    draw = random.Random(seed)
    for _ in range(count):
        number, goods, town = draw.randint(10, 99), draw.choice(_GOODS), draw.choice(_TOWNS)
        record = f'{{"to": "{town}", "item": "{goods}", "count": {number}, "paid": false}}'
        yield f"Please send {number} {goods} to {town}.\n{record}"


def batches(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    with np.load(folder / "train.npz") as arrays:
        for start in range(0, STEPS * ROWS, ROWS):
            yield {name: array[start : start + ROWS] for name, array in arrays.items()}
