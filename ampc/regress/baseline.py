"""Baseline files: what each model of a suite gave when it was last recorded."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ampc.support.config import as_table, check_format, check_keys, read_json
from ampc.support.errors import AmpcError

FORMAT = 1

Counts = dict[str, dict[str, int]]


@dataclass(frozen=True)
class Snapshot:
    settings: str
    """Such as ``conversion to float16 at O2 for cuda``."""
    device: str
    valid: bool
    """Whether ONNX's checker accepts it. It may be false only where it is of the source too."""
    size: int
    casts: int
    ops: Counts
    """Nodes per op and precision."""
    fp32_causes: Counts
    """fp32 nodes per op and cause."""
    error: float | None = None
    losses: list[float] | None = None
    skipped: int | None = None


def baseline_text(snapshots: Mapping[str, Snapshot]) -> str:
    """One op to a line, so that a change reads well in review."""
    models = {
        name: {key: item for key, item in asdict(snapshot).items() if item is not None}
        for name, snapshot in snapshots.items()
    }
    return _laid_out({"format": FORMAT, "models": models}, 0) + "\n"


def _laid_out(item: Any, depth: int) -> str:
    if not (isinstance(item, dict) and any(isinstance(part, dict) for part in item.values())):
        return json.dumps(item, ensure_ascii=False, allow_nan=False)
    indent = "  " * depth
    lines = (f"{indent}  {_laid_out(k, 0)}: {_laid_out(v, depth + 1)}" for k, v in item.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def read_baseline(path: Path) -> dict[str, Snapshot]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    where, table = f"baseline {path}", read_json(path, "baseline")
    check_format(table, FORMAT, where)
    check_keys(table, ("format", "models"), where)
    models = as_table(table.get("models"), f"{where}: models")
    return {name: _snapshot(item, f"{where}, model {name!r}") for name, item in models.items()}


def _snapshot(item: Any, where: str) -> Snapshot:
    table = as_table(item, where)
    check_keys(table, _CHECKS, where)
    for field in fields(Snapshot):
        is_given = field.name in table or field.default is MISSING
        if is_given and not _CHECKS[field.name](table.get(field.name)):
            raise AmpcError(
                f"{where}: {field.name!r} is missing or damaged; "
                "delete the file and record it again with --update"
            )
    return Snapshot(**table)


def _is_count(item: Any) -> bool:
    return type(item) is int and item >= 0


def _is_number(item: Any) -> bool:
    return type(item) in (int, float) and math.isfinite(item)


def _is_counts(item: Any) -> bool:
    return isinstance(item, dict) and all(
        isinstance(counts, dict) and all(map(_is_count, counts.values()))
        for counts in item.values()
    )


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "settings": lambda item: isinstance(item, str),
    "device": lambda item: isinstance(item, str),
    "valid": lambda item: isinstance(item, bool),
    "size": _is_count,
    "casts": _is_count,
    "ops": _is_counts,
    "fp32_causes": _is_counts,
    "error": _is_number,
    "losses": lambda item: isinstance(item, list) and bool(item) and all(map(_is_number, item)),
    "skipped": _is_count,
}
