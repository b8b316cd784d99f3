"""Data that can be read only once, for two readers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

MOST_BATCHES = 8


class Remembered(Iterator[Any]):
    """Passes on every batch, and keeps the first few."""

    def __init__(self, data: Iterator[Any]) -> None:
        self._data = data
        self.first: list[Any] = []

    def __next__(self) -> Any:
        item = next(self._data)
        if len(self.first) < MOST_BATCHES:
            self.first.append(copy.deepcopy(item))  # the source may reuse its buffers
        return item
