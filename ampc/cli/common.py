"""Options and output that the commands share. Commands import the rest of ampc when they run."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model.", show_default=False)]
OptionalDtype = Annotated[str | None, typer.Option(help="float16 (the default) or bfloat16.")]
OptionalLevel = Annotated[str | None, typer.Option(help="O0, OD, O1 or O2 (the default).")]
OptionalTarget = Annotated[
    str | None, typer.Option(help="cuda (the default), webgpu, tensorrt, or onnx for any runtime.")
]
Device = Annotated[
    str, typer.Option(help="auto, cuda or webgpu (which never fall back), or cpu (emulates).")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", help="A Python file of passes and rules.")
]
PrintPipeline = Annotated[
    bool, typer.Option("--print-pipeline", help="Print this command as a pipeline file, and stop.")
]
HtmlReport = Annotated[Path | None, typer.Option("--report", help="Also write an HTML report.")]


def print_json(result: Any) -> None:
    """Strict JSON, in which a number that is not finite is the string "inf", "-inf" or "nan"."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [strict(value) for value in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(strict(result), indent=2))


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Shows what is going on: a spinner on a terminal, elsewhere a line for each slow stage."""
    from ampc.report.terminal import console, plain

    errors = console(stderr=True)
    if errors.is_terminal:
        with errors.status("") as status:
            yield lambda text: status.update(plain(text))
    else:
        yield lambda text: errors.print(plain(text)) if " " in text else None
