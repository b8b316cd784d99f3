from __future__ import annotations

import json
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ampc.cli import common
from ampc.cli.flags import with_flags
from ampc.support.errors import AmpcError
from ampc.support.options.commands import CONVERT
from ampc.support.options.model import Option

if TYPE_CHECKING:
    from ampc.passes.context import Context
    from ampc.passes.manager import Observer
    from ampc.passes.pipeline import Pipeline
    from ampc.passes.registry import Pass

_OF_CALIBRATE = {name: CONVERT[name] for name in ("data", "device")}


@with_flags(_OF_CALIBRATE)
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
    dump_after: Annotated[
        list[str] | None,
        typer.Option(metavar="PASS", help="Print the model after a pass, or 'all'."),
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Dump only what the pass changed.")] = False,
    show_list: Annotated[
        bool, typer.Option("--list", help="Describe the passes, and stop.")
    ] = False,
    plugins: common.Plugins = None,
    save_plan: Annotated[Path | None, typer.Option(help="Also write the plan, as JSON.")] = None,
    report: common.HtmlReport = None,
    as_json: common.AsJson = False,
    **options: Any,
) -> None:
    """Run a pipeline of your own."""
    from ampc.api.extend import load_plugins
    from ampc.api.pipelines import own_pipeline, pipeline_file, with_option
    from ampc.cli.outputs import run_and_save

    load_plugins(plugins)
    if show_list:
        _list_passes(as_json)
        return
    if model is None or passes is None:
        raise AmpcError("name a MODEL and its --passes; --list shows the passes")
    pipeline = own_pipeline(
        passes, options["device"] or "auto", dtype=dtype, level=level, target=target
    )
    for setting in settings or ():
        pipeline = with_option(pipeline, *_parse_setting(setting))
    if data := options["data"]:
        pipeline = with_option(pipeline, "calibrate", "data", data)
    watched = [name.strip() for word in dump_after or ["all"] * diff for name in word.split(",")]
    run_and_save(
        pipeline,
        model,
        output,
        as_json,
        plan_file=save_plan,
        report_file=report,
        other_inputs=[path for path in (pipeline_file(passes), *(plugins or ())) if path],
        observe=_dumper(model, _running(watched, pipeline), diff, to_stderr=as_json)
        if watched
        else None,
        timings=True,
    )


def _list_passes(as_json: bool) -> None:
    from ampc.passes.registry import find_pass, pass_names
    from ampc.report.terminal import show_table

    found = [find_pass(name) for name in pass_names()]
    if as_json:
        common.print_json({"passes": list(map(_described, found))})
    else:
        table = [(p.name, p.summary, ", ".join(map(_option, p.options.items()))) for p in found]
        show_table(("pass", "what it does", "options"), table)


def _described(found: Pass) -> dict[str, Any]:
    facts = {
        relation: [fact.name for fact in getattr(found, relation)]
        for relation in ("needs", "uses", "provides", "preserves")
    }
    head = {"name": found.name, "summary": found.summary, "requires": found.requires}
    return {**head, "options": [*found.options], **facts}


def _option(pair: tuple[str, Option]) -> str:
    name, default = pair[0], pair[1].default
    is_plain = isinstance(default, bool | int | float | str)
    return f"{name}={json.dumps(default)}" if is_plain else name


def _parse_setting(text: str) -> tuple[str, str, Any]:
    key, equals, written = text.partition("=")
    name, dot, option = key.strip().rpartition(".")
    option = option.replace("-", "_")
    if not (equals and dot):
        raise AmpcError(f"--set takes PASS.OPTION=VALUE, not {text!r}")
    try:
        return name, option, tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        return name, option, {"true": True, "false": False}.get(written.lower(), written)


def _running(watched: list[str], pipeline: Pipeline) -> set[str]:
    """The watched passes, each of which the pipeline must list or imply."""
    from ampc.passes.registry import find_pass

    running = [call.name for call in pipeline.calls]
    for name in running:
        found = find_pass(name)
        implied = [*found.requires, *(member.name for member in found.members)]
        implied += [fact.provider for fact in found.uses if fact.provider]
        implied += ["finish-step"] * (name == "update")
        running += [other for other in implied if other not in running]
    names = {find_pass(name).name for name in watched if name != "all"}
    for name in names.difference(running):
        raise AmpcError(f"--dump-after names the pass {name!r}, which the pipeline does not run")
    return set(running) if "all" in watched else names


def _dumper(model: Path, names: set[str], as_diff: bool, to_stderr: bool) -> Observer:
    from ampc.graph.io.load import load_model
    from ampc.report.dump import diff, model_text
    from ampc.report.terminal import say

    previous = model_text(load_model(model)) if as_diff else []

    def observe(name: str, context: Context) -> None:
        nonlocal previous
        is_watched = name in names
        current = model_text(context.model) if is_watched or as_diff else []
        if is_watched:
            lines = (diff(previous, current, name) or ["no change"]) if as_diff else current
            for line in (f"=== after {name} ===", *lines):
                say(line, stderr=to_stderr)
        previous = current

    return observe
