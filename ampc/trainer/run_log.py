"""The JSON Lines log of a run, which after a resume reads as if the run had never stopped."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from ampc.support.errors import AmpcError
from ampc.support.files import write_text

FORMAT = 1
Record = dict[str, Any]

_NOT_FINITE = ("inf", "-inf", "nan")


class RunLog:
    """Records in memory, and on disk too if there is a path."""

    def __init__(self, path: Path | None, resumed_at: int = 0) -> None:
        self.path = path
        self.records: list[Record] = []
        if path is not None:
            # Steps after the checkpoint are about to be taken again.
            self.records = [record for record in _read(path) if record["step"] <= resumed_at]
            write_text(path, "".join(map(_line, self.records)))

    def add(self, **record: Any) -> None:
        self.records.append(record)
        if self.path is not None:
            try:
                with self.path.open("a", encoding="utf-8", newline="") as stream:
                    stream.write(_line(record))
            except OSError as error:
                raise AmpcError(f"cannot write {self.path}: {error.strerror}") from None


def _line(record: Record) -> str:
    """Strict JSON, which has no word for a number that is not finite."""
    strict = {
        key: str(item) if isinstance(item, float) and not math.isfinite(item) else item
        for key, item in record.items()
    }
    return json.dumps({"format": FORMAT, **strict}) + "\n"


def _read(path: Path) -> list[Record]:
    try:
        text = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise AmpcError(f"cannot read the log {path}: {error.strerror}") from None
    *lines, unfinished = text.split(b"\n")  # a kill may cut the last line short
    try:
        records = [json.loads(line) for line in lines if line.strip()]
        is_log = all(r.pop("format") == FORMAT and isinstance(r["step"], int) for r in records)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_log = False
    if not is_log or not b'{"format"'.startswith(unfinished.rstrip(b"\0")[:9]):
        raise AmpcError(f"{path} is not a log of this 'ampc train'; refusing to write over it")
    return [
        {key: float(item) if item in _NOT_FINITE else item for key, item in record.items()}
        for record in records
    ]
