"""The record of what was rewritten and what was not, and the rewrites to leave out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ampc.rewrite.rule import require_known

_JOURNAL = "ampc.journal"


class Entry(NamedTuple):
    rewrite: str
    nodes: tuple[str, ...]
    """The names of the matched nodes; the root's is last."""
    reason: str = ""
    """Why it was refused."""


@dataclass
class Journal:
    without: set[str] = field(default_factory=set)
    """The names of rewrites that must not apply."""
    applied: list[Entry] = field(default_factory=list)
    shifts: dict[str, int] = field(default_factory=dict)
    """The large tensors that were rescaled, each with the bits that its stream was lowered by."""
    unfused: dict[str, str] = field(default_factory=dict)
    """Why each Softmax stayed in the conversion that a plan repeats, by its name."""
    _refused: dict[tuple[str, str], Entry] = field(default_factory=dict)

    def refuse(self, rewrite: str, nodes: Iterable[str], reason: str) -> None:
        entry = Entry(rewrite, tuple(nodes), reason)
        self._refused.setdefault((rewrite, entry.nodes[-1]), entry)

    def reason(self, rewrite: str, root: str) -> str | None:
        """Why the rewrite was first refused at the node of this name."""
        entry = self._refused.get((rewrite, root))
        return None if entry is None else entry.reason

    @property
    def refusals(self) -> list[Entry]:
        """The matches that stayed, less those of which a part was rewritten after all."""
        gone = {name for entry in self.applied for name in entry.nodes}
        return [entry for entry in self._refused.values() if gone.isdisjoint(entry.nodes)]

    def account(self, rewrite: str) -> str:
        """One line on what a rewrite did, with its first refusal."""
        count = sum(entry.rewrite == rewrite for entry in self.applied)
        refused = [entry for entry in self.refusals if entry.rewrite == rewrite]
        text = f"rewrite {rewrite!r} replaced {count} of {count + len(refused)} matches"
        return f"{text}; not at {refused[0].nodes[-1]!r}: {refused[0].reason}" if refused else text


def journal_of(model: ir.Model, without: Collection[str] = ()) -> Journal:
    """The model's journal. Rewrites that are named here stay out of later passes too."""
    require_known(without)
    journal: Journal = model.meta.setdefault(_JOURNAL, Journal())
    journal.without.update(without)
    return journal
