from __future__ import annotations

from typing import Annotated

import typer

from ampc.cli import common


def command(
    model: common.Model,
    node: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Say why for each of these nodes.")
    ] = None,
    dtype: common.OptionalDtype = None,
    level: common.OptionalLevel = None,
    data: common.Data = None,
    tolerance: common.Tolerance = None,
    probe: common.Probe = True,
    headroom: common.Headroom = None,
    target: common.OptionalTarget = None,
    keep_opset: common.KeepOpset = False,
    placement: common.Placement = None,
    low: common.LowOps = None,
    fp32: common.Fp32Ops = None,
    gray: common.GrayOps = None,
    fp32_nodes: common.Fp32Nodes = None,
    fp32_tensors: common.Fp32Tensors = None,
    only: common.Only = None,
    plugins: common.Plugins = None,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
) -> None:
    """Calls per op type and precision, and why nodes are fp32.

    A lowered model or a step is described as it is; any other as convert would leave it.
    """
    from ampc.api.convert import conversion_pipeline
    from ampc.api.explain import explain
    from ampc.report import text
    from ampc.report.terminal import say, show_warnings

    lists = common.op_lists(
        low=low, fp32=fp32, gray=gray, fp32_nodes=fp32_nodes, fp32_tensors=fp32_tensors, only=only
    )
    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=lists, placement=placement,
        data=data or None, tolerance=tolerance, probe=probe, headroom=headroom,
        keep_opset=keep_opset, device=device, plugins=plugins or (),
    )  # fmt: skip
    replan = bool(dtype or level or target or placement or data or lists.as_options())
    with common.status_line() as progress:
        report, is_plan = explain(model, pipeline, node or (), replan, progress)
    if as_json:
        common.print_json({"planned": is_plan, **report.to_dict(with_nodes=True)})
        return
    show_warnings(report.warnings)
    if node:
        text.show_nodes(report.nodes)
        return
    say(
        f"As convert would leave it, in {report.dtype} at {report.level}:"
        if is_plan
        else "As it is:"
    )
    text.show_op_counts(report)
    say("")
    text.show_reasons(report)
