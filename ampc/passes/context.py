"""What a pass is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.graph.io.load import SOURCES
from ampc.passes.facts import Fact, Value
from ampc.support.files import PathLike
from ampc.support.settings import Settings


@dataclass
class Context:
    """The model, which passes change in place, and what earlier passes found out about it."""

    model: ir.Model
    settings: Settings
    progress: Callable[[str], None] = lambda _: None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timings: list[tuple[str, float]] = field(default_factory=list)
    """For reports only."""
    facts: dict[Fact[Any], Any] = field(default_factory=dict)
    """All that is true of the model as it now is."""
    expired: dict[Fact[Any], str] = field(default_factory=dict)
    """What was true once, and the pass that ended that."""
    options: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each pass was last run with, in case it has to be run again."""
    scheduled: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """The options of each pass of the pipeline, whether or not it has run yet."""
    refiners: dict[Fact[Any], list[str]] = field(default_factory=dict)
    """The passes that improved a fact. If it is made again, they are run again."""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def protect(self, *paths: PathLike) -> None:
        """Record files that were read, so that no output replaces them."""
        self.model.meta[SOURCES] = (*self.model.meta.get(SOURCES, ()), *paths)

    def put(self, fact: Fact[Value], value: Value) -> None:
        """Leave one of the facts that the pass ``provides``."""
        self.facts[fact] = value
        self.expired.pop(fact, None)

    def holds(self, fact: Fact[Any]) -> bool:
        return fact in self.facts

    def find(self, fact: Fact[Value]) -> Value | None:
        return self.facts.get(fact)

    def get(self, fact: Fact[Value]) -> Value:
        """One of the facts that the pass ``needs``."""
        value: Value = self.facts[fact]
        return value
