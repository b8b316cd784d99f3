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
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Dtype = Annotated[str, typer.Option(help="float16 or bfloat16.")]
Level = Annotated[str, typer.Option(help="O0, OD, O1 or O2.")]
Target = Annotated[str, typer.Option(help="cuda, webgpu, or onnx for whatever the schemas allow.")]
OptionalDtype = Annotated[str | None, typer.Option(help="float16 (the default) or bfloat16.")]
OptionalLevel = Annotated[str | None, typer.Option(help="O0, OD, O1 or O2 (the default).")]
OptionalTarget = Annotated[
    str | None, typer.Option(help="cuda (the default), webgpu, or onnx for any runtime.")
]
Tolerance = Annotated[
    float | None, typer.Option(help="Largest relative error: 1e-2 for fp16, 5e-2 for bf16.")
]
KeepOpset = Annotated[bool, typer.Option("--keep-opset", help="Never raise the model's opset.")]
Device = Annotated[
    str, typer.Option(help="auto, cuda or webgpu (which never fall back), or cpu (emulates).")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Data = Annotated[
    list[Path] | None, typer.Option(metavar="FEEDS...", help="Inputs: files or folders of arrays.")
]
Probe = Annotated[
    bool, typer.Option("--probe/--no-probe", help="Without --data, run on synthetic inputs.")
]
Headroom = Annotated[
    float | None, typer.Option(help="Keep fp32 what comes within this factor of overflow (4).")
]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", help="A Python file of passes and rules.")
]
PrintPipeline = Annotated[
    bool, typer.Option("--print-pipeline", help="Print this command as a pipeline file, and stop.")
]
HtmlReport = Annotated[Path | None, typer.Option("--report", help="Also write an HTML report.")]


def _precision(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Precision")


Placement = Annotated[str | None, _precision("--placement", "NAME", "optimal, follow or promote.")]
LowOps = Annotated[list[str] | None, _precision("--low", "OPS", "Move ops to the low list.")]
Fp32Ops = Annotated[list[str] | None, _precision("--fp32", "OPS", "Move ops to the fp32 list.")]
GrayOps = Annotated[list[str] | None, _precision("--gray", "OPS", "Move ops to the gray list.")]
Fp32Nodes = Annotated[list[str] | None, _precision("--fp32-nodes", "GLOB", "Keep nodes in fp32.")]
Fp32Tensors = Annotated[
    list[str] | None, _precision("--fp32-tensors", "GLOB", "Keep tensors in fp32.")
]
Only = Annotated[
    list[str] | None, _precision("--only", "GLOB", "Lower only these nodes or scopes.")
]


def op_lists(**flags: list[str] | None) -> Any:
    """An ``OpLists`` from the flags of the same names. Ops may be separated by commas."""
    from ampc.precision.op_lists import OpLists

    given = {name: words or [] for name, words in flags.items()}
    for name in ("low", "fp32", "gray"):
        given[name] = [op.strip() for word in given[name] for op in word.split(",") if op.strip()]
    return OpLists(**given)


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
