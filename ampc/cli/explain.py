from __future__ import annotations

from typing import Annotated, Any

import typer

from ampc.cli import common
from ampc.cli.flags import given, with_flags
from ampc.support.options.commands import CONVERT, OP_LISTS, leaving_out

_OPTIONS = leaving_out(CONVERT, "plan", "low_io", "low_cache")


@with_flags(_OPTIONS, OP_LISTS)
def command(
    model: common.Model,
    node: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Say why for each of these nodes.")
    ] = None,
    dtype: common.OptionalDtype = None,
    level: common.OptionalLevel = None,
    target: common.OptionalTarget = None,
    plugins: common.Plugins = None,
    as_json: common.AsJson = False,
    **options: Any,
) -> None:
    """Calls per op type and precision, why nodes are fp32, and why a Softmax is not fused.

    A lowered model or a step is described as it is; any other as convert would leave it.
    """
    from ampc.api.convert import conversion_pipeline
    from ampc.api.explain import explain
    from ampc.precision.op_lists import OpLists
    from ampc.report import text
    from ampc.report.terminal import say, show_warnings

    lists, chosen = given(options, OP_LISTS), given(options, _OPTIONS)
    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=OpLists(**lists), plugins=plugins or (),
        **chosen,
    )  # fmt: skip
    replan = bool(dtype or level or target or lists or chosen.keys() & {"placement", "data"})
    with common.status_line() as progress:
        report, is_plan = explain(model, pipeline, node or (), replan, progress)
    if as_json:
        common.print_json({"planned": is_plan, **report.to_dict(with_nodes=True)})
        return
    show_warnings(report.warnings)
    if node:
        text.show_nodes(report)
        return
    say(
        f"As convert would leave it, in {report.dtype} at {report.level}:"
        if is_plan
        else "As it is:"
    )
    text.show_op_counts(report)
    say("")
    text.show_reasons(report)
    text.show_unfused(report)
    text.show_shares(report)
