from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ampc.cli import common


def command(
    path: Annotated[Path, typer.Argument(metavar="SUITE.toml", help="The models and settings.")],
    update: Annotated[bool, typer.Option("--update", help="Record the baseline anew.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Run only the models of these names.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a summary in Markdown.")
    ] = None,
    plugins: common.Plugins = None,
    device: Annotated[
        str | None, typer.Option(help="cpu (the default, which emulates), cuda, webgpu or auto.")
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Hold a set of models to recorded baselines."""
    from ampc.api.extend import load_plugins
    from ampc.regress import views
    from ampc.regress.run import RECORDED, REGRESSED, Verdict, files_read, run_suite
    from ampc.regress.suite import read_suite
    from ampc.report.terminal import printable, say, show_warnings
    from ampc.support.files import check_outputs, write_text

    load_plugins(plugins)
    suite = read_suite(path, device)
    outputs = [file for file in (junit, markdown) if file is not None]
    check_outputs([*outputs, suite.baseline], [*files_read(suite), *(plugins or ())])
    width = max(len(printable(entry.name)) for entry in suite.entries)

    def show(verdict: Verdict) -> None:
        status = verdict.status if verdict.passed else verdict.status.upper()
        line = f"{status:<10}{printable(verdict.name):<{width}}  {views.figures(verdict)}"
        say(line.rstrip(), "" if verdict.passed else "bold red", stderr=as_json)
        for detail in views.details(verdict):
            say(f"{'':<12}{detail}", stderr=as_json)

    run = run_suite(suite, only or (), update, show)
    for file, view in ((junit, views.as_junit), (markdown, views.as_markdown)):
        if file is not None:
            write_text(file, view(run))
    show_warnings(run.warnings)
    statuses = {verdict.status for verdict in run.verdicts}
    if as_json:
        common.print_json(views.as_json(run))
    else:
        say(views.conclusion(run), "green" if run.passed else "bold red")
        if RECORDED in statuses:
            say(f"wrote {suite.baseline}")
        if REGRESSED in statuses:
            say("If the change is meant, record it with --update.")
    if not run.passed:
        raise typer.Exit(1)
