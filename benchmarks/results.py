"""What a section found, as JSON and as the tables of docs/benchmarks.md."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ampc.support.config import check_format, read_json
from ampc.support.files import write_text

FORMAT = 1
FAILED = math.nan
"""A figure that could not be measured. It spreads through ratios, and meets no target."""


def shown(number: float, spec: str) -> str:
    return "fails" if math.isnan(number) else format(number, spec)


def joined(numbers: Sequence[float], spec: str) -> str:
    return " / ".join(shown(number, spec) for number in numbers)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


@dataclass(frozen=True)
class Target:
    what: str
    goal: str
    measured: str
    met: bool


@dataclass
class Result:
    blocks: list[str] = field(default_factory=list)
    """Markdown."""
    targets: list[Target] = field(default_factory=list)
    machine: str = ""

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.blocks.append(markdown_table(header, rows))

    def at_most(
        self, what: str, limit: float, figures: float | Mapping[str, float], spec: str = ".3f"
    ) -> None:
        self._bound(what, f"at most {limit:g}", limit, figures, spec, sign=1)

    def at_least(
        self, what: str, limit: float, figures: float | Mapping[str, float], spec: str = ".3f"
    ) -> None:
        self._bound(what, f"at least {limit:g}", limit, figures, spec, sign=-1)

    def _bound(
        self,
        what: str,
        goal: str,
        limit: float,
        figures: float | Mapping[str, float],
        spec: str,
        sign: int,
    ) -> None:
        """Of several figures, quotes all that miss the limit, or else the worst."""
        named = figures if isinstance(figures, Mapping) else {"": figures}
        if not named:  # a run on some of the models
            return
        misses = [name for name, figure in named.items() if not sign * figure <= sign * limit]
        quoted = misses or [max(named, key=lambda name: sign * named[name])]
        words = [shown(named[name], spec) + (f" ({name})" if name else "") for name in quoted]
        self.targets.append(Target(what, goal, ", ".join(words), met=not misses))

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Result:
        table = read_json(path, "results")
        check_format(table, FORMAT, str(path))
        return cls(table["blocks"], [Target(**item) for item in table["targets"]], table["machine"])


def targets_table(targets: Sequence[Target]) -> str:
    rows = [(t.what, t.goal, t.measured, "met" if t.met else "**missed**") for t in targets]
    return markdown_table(("Target", "Goal", "Measured (the worst, if all meet it)", ""), rows)


def section_text(result: Result, pages_machine: str = "") -> str:
    """It names its machine, unless the page already has."""
    targets = [targets_table(result.targets)] if result.targets else []
    machine = [f"Machine: {result.machine}."] if result.machine != pages_machine else []
    return "\n\n".join([*result.blocks, *targets, *machine])


def replace_between_markers(page: str, name: str, text: str) -> str:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    pattern = f"{re.escape(begin)}.*?{re.escape(end)}"
    page, count = re.subn(pattern, lambda _: f"{begin}\n{text}\n{end}", page, flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"the page must have one {begin} and one {end}")
    return page
