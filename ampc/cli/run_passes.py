from __future__ import annotations

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ampc.cli import common
from ampc.support.errors import AmpcError

if TYPE_CHECKING:
    from ampc.passes.context import Context
    from ampc.passes.manager import Observer
    from ampc.passes.pipeline import Pipeline


def command(
    model: Annotated[Path | None, typer.Argument(metavar="MODEL", help="An ONNX model.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write.")
    ] = None,
    passes: Annotated[
        str | None, typer.Option(metavar="A,B,C|FILE.toml", help="Names, or a pipeline file.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="PASS.OPTION=VALUE", help="Set an option.")
    ] = None,
    dtype: common.OptionalDtype = None,
    level: common.OptionalLevel = None,
    target: common.OptionalTarget = None,
    data: common.Data = None,
    dump_after: Annotated[
        list[str] | None,
        typer.Option(metavar="PASS", help="Print the model after a pass, or 'all'."),
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Dump only what the pass changed.")] = False,
    show_list: Annotated[
        bool, typer.Option("--list", help="Describe the passes, and stop.")
    ] = False,
    plugins: common.Plugins = None,
    report: common.HtmlReport = None,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
) -> None:
    """Run a pipeline of your own."""
    from ampc.api.extend import load_plugins
    from ampc.api.pipelines import own_pipeline, pipeline_file
    from ampc.cli.outputs import run_and_save

    load_plugins(plugins)
    if show_list:
        _list_passes(as_json)
        return
    if model is None or passes is None:
        raise AmpcError("name a MODEL and its --passes; --list shows the passes")
    pipeline = own_pipeline(passes, dtype=dtype, level=level, target=target)
    for setting in settings or ():
        pipeline = _with_option(pipeline, *_parse_setting(setting))
    if data:
        pipeline = _with_option(pipeline, "calibrate", "data", data)
    if device != "auto":
        pipeline = _with_option(pipeline, "calibrate", "device", device)
    watched = [name for word in dump_after or ["all"] * diff for name in word.split(",")]
    run_and_save(
        pipeline,
        model,
        output,
        as_json,
        report_file=report,
        other_inputs=[path for path in (pipeline_file(passes), *(plugins or ())) if path],
        observe=_dumper(model, watched, diff, to_stderr=as_json) if watched else None,
        timings=True,
    )


def _list_passes(as_json: bool) -> None:
    from ampc.passes.registry import find_pass, pass_names
    from ampc.report.terminal import show_table

    found = [find_pass(name) for name in pass_names()]
    if as_json:
        rows = [{"name": p.name, "summary": p.summary, "options": list(p.options)} for p in found]
        common.print_json({"passes": rows})
    else:
        table = [(p.name, p.summary, ", ".join(p.options)) for p in found]
        show_table(("pass", "what it does", "options"), table)


def _parse_setting(text: str) -> tuple[str, str, Any]:
    key, equals, written = text.partition("=")
    name, dot, option = key.strip().rpartition(".")
    if not (equals and dot):
        raise AmpcError(f"--set takes PASS.OPTION=VALUE, not {text!r}")
    try:
        return name, option, tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        return name, option, written


def _with_option(pipeline: Pipeline, name: str, option: str, value: Any) -> Pipeline:
    from ampc.passes.registry import find_pass

    names = [find_pass(call.name).name for call in pipeline.calls]
    if find_pass(name).name not in names:
        raise AmpcError(f"{option!r} is for the pass {name!r}, which the pipeline does not list")
    calls = [
        replace(call, options={**call.options, option: value})
        if own == find_pass(name).name
        else call
        for call, own in zip(pipeline.calls, names, strict=True)
    ]
    return replace(pipeline, calls=calls)


def _dumper(model: Path, watched: list[str], as_diff: bool, to_stderr: bool) -> Observer:
    from ampc.graph.load import load_model
    from ampc.passes.registry import find_pass
    from ampc.report.dump import diff, model_text
    from ampc.report.terminal import say

    names = {name if name == "all" else find_pass(name).name for name in watched}
    previous = model_text(load_model(model)) if as_diff else []

    def observe(name: str, context: Context) -> None:
        nonlocal previous
        is_watched = not names.isdisjoint({name, "all"})
        current = model_text(context.model) if is_watched or as_diff else []
        if is_watched:
            lines = (diff(previous, current, name) or ["no change"]) if as_diff else current
            for line in (f"=== after {name} ===", *lines):
                say(line, stderr=to_stderr)
        previous = current

    return observe
