"""What a pass is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from ampc.graph.io.load import SOURCES
from ampc.support.files import PathLike
from ampc.support.settings import Settings

Fact = TypeVar("Fact")


@dataclass
class Context:
    """The model, which passes change in place, and what earlier passes found out about it."""

    model: ir.Model
    settings: Settings
    progress: Callable[[str], None] = lambda _: None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timings: list[tuple[str, float]] = field(default_factory=list)
    done: set[str] = field(default_factory=set)
    """The passes whose results still hold."""
    options: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each pass was last run with, in case it has to be run again."""
    _facts: dict[type, Any] = field(default_factory=dict)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def protect(self, *paths: PathLike) -> None:
        """Record files that were read, so that no output replaces them."""
        self.model.meta[SOURCES] = (*self.model.meta.get(SOURCES, ()), *paths)

    def put(self, fact: object) -> None:
        """Leave a result for later passes, which ask for it by its class."""
        self._facts[type(fact)] = fact

    def find(self, kind: type[Fact]) -> Fact | None:
        return self._facts.get(kind)

    def get(self, kind: type[Fact]) -> Fact:
        """A result that one of the pass's ``requires`` leaves."""
        fact: Fact = self._facts[kind]
        return fact
