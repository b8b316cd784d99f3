"""ampc compile"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ampc.cli import common
from ampc.cli.flags import with_flags
from ampc.support.options.commands import DECORATE, MINIMIZE, OP_LISTS
from ampc.support.options.training import ADAPTING


def _panel(panel: str) -> Any:
    def option(text: str, metavar: str | None = None, *flags: str) -> Any:
        return typer.Option(
            *flags, help=text, metavar=metavar, show_default=False, rich_help_panel=panel
        )

    return option


_optimizer, _precision, _lora = _panel("Optimizer"), _panel("Precision"), _panel(ADAPTING)
Number = float | None
Words = list[str] | None


@with_flags(MINIMIZE, DECORATE, OP_LISTS)
def command(
    model: common.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="STEP", help="The step to write.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Flags replace them.")
    ] = None,
    optimizer: Annotated[
        str | None, _optimizer("sgd, momentum, adam or adamw (adamw).", "NAME")
    ] = None,
    lr: Annotated[Number, _optimizer("The learning rate (0.001).", "RATE")] = None,
    momentum: Annotated[Number, _optimizer("For momentum (0.9).", "X")] = None,
    nesterov: Annotated[bool | None, _optimizer("For momentum: Nesterov's form.")] = None,
    beta1: Annotated[Number, _optimizer("For adam and adamw (0.9).", "X")] = None,
    beta2: Annotated[Number, _optimizer("For adam and adamw (0.999).", "X")] = None,
    epsilon: Annotated[Number, _optimizer("For adam and adamw (1e-8).", "X")] = None,
    weight_decay: Annotated[Number, _optimizer("L2 decay; decoupled in adamw (0.01).", "X")] = None,
    l1_decay: Annotated[Number, _optimizer("L1 decay instead.", "X")] = None,
    rescale_grad: Annotated[Number, _optimizer("Multiply the gradients (1).", "X")] = None,
    clip_global_norm: Annotated[Number, _optimizer("Clip all gradients' norm.", "X")] = None,
    clip_norm: Annotated[Number, _optimizer("Clip each gradient's norm.", "X")] = None,
    clip_value: Annotated[str | None, _optimizer("Clip each element.", "MAX|MIN,MAX")] = None,
    group: Annotated[
        Words, _optimizer("A parameter group, as in 'head.* lr=10 weight_decay=0'.", "GROUP")
    ] = None,
    multi_tensor: Annotated[bool | None, _optimizer("Pack parameters in buckets (on).")] = None,
    bucket_size: Annotated[int | None, _optimizer("Elements in a bucket (2**24).", "N")] = None,
    lora_rank: Annotated[int | None, _lora("The adapters' rank (8).", "N")] = None,
    lora_alpha: Annotated[Number, _lora("They are scaled by alpha / rank (16).", "X")] = None,
    lora_dropout: Annotated[Number, _lora("Dropout on their inputs (0).", "X")] = None,
    dtype: Annotated[str | None, _precision("float16 or bfloat16 (float16).", "TYPE")] = None,
    level: Annotated[str | None, _precision("O0, OD, O1 or O2 (O1).", "NAME")] = None,
    target: Annotated[
        str | None, _precision("cuda, webgpu, tensorrt or onnx (cuda).", "NAME")
    ] = None,
    plugin: common.Plugins = None,
    report: common.HtmlReport = None,
    print_pipeline: common.PrintPipeline = False,
    as_json: common.AsJson = False,
    **options: Any,
) -> None:
    """Compile a model into a training step: forward, backward, loss scaling and update."""
    flags = locals() | options
    from ampc.cli.compile_job import run

    run(flags)
