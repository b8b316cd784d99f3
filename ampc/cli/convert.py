from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ampc.cli import common


def command(
    model: common.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write.")
    ] = None,
    dtype: common.OptionalDtype = None,
    level: common.OptionalLevel = None,
    data: common.Data = None,
    tolerance: common.Tolerance = None,
    probe: common.Probe = True,
    headroom: common.Headroom = None,
    target: common.OptionalTarget = None,
    low_io: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Make these inputs and outputs 16-bit.")
    ] = None,
    keep_opset: common.KeepOpset = False,
    placement: common.Placement = None,
    low: common.LowOps = None,
    fp32: common.Fp32Ops = None,
    gray: common.GrayOps = None,
    fp32_nodes: common.Fp32Nodes = None,
    fp32_tensors: common.Fp32Tensors = None,
    only: common.Only = None,
    plan: Annotated[Path | None, typer.Option(help="Apply a saved plan; do not calibrate.")] = None,
    save_plan: Annotated[Path | None, typer.Option(help="Also write the plan, as JSON.")] = None,
    report: common.HtmlReport = None,
    plugins: common.Plugins = None,
    print_pipeline: common.PrintPipeline = False,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
) -> None:
    """Lower a model to fp16 or bf16, and show that it is still right."""
    from ampc.api.convert import conversion_pipeline
    from ampc.cli.outputs import run_and_save

    lists = common.op_lists(
        low=low, fp32=fp32, gray=gray, fp32_nodes=fp32_nodes, fp32_tensors=fp32_tensors, only=only
    )
    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=lists, placement=placement,
        data=data or None, tolerance=tolerance, probe=probe, headroom=headroom, low_io=low_io or (),
        keep_opset=keep_opset, plan=plan, device=device, plugins=plugins or (),
    )  # fmt: skip
    if print_pipeline:
        print(pipeline.to_toml(), end="")
        return
    run_and_save(pipeline, model, output, as_json, plan_file=save_plan, report_file=report)
