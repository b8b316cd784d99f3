from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ampc.cli import common
from ampc.cli.flags import given, with_flags
from ampc.support.options.commands import CONVERT, OP_LISTS


@with_flags(CONVERT, OP_LISTS)
def command(
    model: common.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write.")
    ] = None,
    dtype: common.OptionalDtype = None,
    level: common.OptionalLevel = None,
    target: common.OptionalTarget = None,
    save_plan: Annotated[Path | None, typer.Option(help="Also write the plan, as JSON.")] = None,
    report: common.HtmlReport = None,
    plugins: common.Plugins = None,
    print_pipeline: common.PrintPipeline = False,
    as_json: common.AsJson = False,
    **options: Any,
) -> None:
    """Lower a model to fp16 or bf16, and show that it is still right."""
    from ampc.api.convert import conversion_pipeline
    from ampc.cli.outputs import run_and_save
    from ampc.precision.op_lists import OpLists

    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=OpLists(**given(options, OP_LISTS)),
        plugins=plugins or (), **given(options, CONVERT),
    )  # fmt: skip
    if print_pipeline:
        print(pipeline.to_toml(), end="")
        return
    run_and_save(pipeline, model, output, as_json, plan_file=save_plan, report_file=report)
