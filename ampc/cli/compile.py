"""ampc compile"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ampc.cli import common


def _panel(panel: str) -> Any:
    def option(text: str, metavar: str | None = None, *flags: str) -> Any:
        return typer.Option(
            *flags, help=text, metavar=metavar, show_default=False, rich_help_panel=panel
        )

    return option


_model, _optimizer = _panel("Loss and parameters"), _panel("Optimizer")
_precision, _scaling = _panel("Precision"), _panel("Loss scaling")
Number = float | None
Words = list[str] | None


def command(
    model: common.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="STEP", help="The step to write.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Flags replace them.")
    ] = None,
    loss: Annotated[
        str | None,
        _model("A tensor, or cross_entropy:, mse:, l1: or bce_with_logits: and an output.", "LOSS"),
    ] = None,
    ignore_index: Annotated[int | None, _model("A label that does not count (-100).", "N")] = None,
    label_smoothing: Annotated[Number, _model("For cross-entropy (0).", "X")] = None,
    weights: Annotated[
        Path | None, _model("Starting values: .npz, .safetensors or an ORT checkpoint.", "FILE")
    ] = None,
    train: Annotated[Words, _model("Train only these weights.", "GLOB")] = None,
    freeze: Annotated[Words, _model("Do not train these weights.", "GLOB")] = None,
    grad: Annotated[Words, _model("A gradient that the model computes.", "P=TENSOR")] = None,
    state: Annotated[Words, _model("An input that the model updates.", "IN=OUT")] = None,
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
    dtype: Annotated[str | None, _precision("float16 or bfloat16 (float16).", "TYPE")] = None,
    level: Annotated[str | None, _precision("O0, OD, O1 or O2 (O1).", "NAME")] = None,
    target: Annotated[str | None, _precision("cuda, webgpu or onnx (cuda).", "NAME")] = None,
    placement: common.Placement = None,
    low: common.LowOps = None,
    fp32: common.Fp32Ops = None,
    gray: common.GrayOps = None,
    fp32_nodes: common.Fp32Nodes = None,
    fp32_tensors: common.Fp32Tensors = None,
    only: common.Only = None,
    master_weight: Annotated[bool | None, _precision("At O2, keep fp32 weights too (on).")] = None,
    master_grad: Annotated[bool | None, _precision("Sum gradients in fp32 (off).")] = None,
    dynamic_loss_scaling: Annotated[bool | None, _scaling("Adapt the scale (on in fp16).")] = None,
    init_loss_scaling: Annotated[Number, _scaling("The first scale (65536 in fp16).", "X")] = None,
    incr_every_n_steps: Annotated[
        int | None, _scaling("Good steps to grow it (2000).", "N")
    ] = None,
    decr_every_n_nan_or_inf: Annotated[
        int | None, _scaling("Overflows to shrink it (1).", "N")
    ] = None,
    incr_ratio: Annotated[Number, _scaling("The factor it grows by (2).", "X")] = None,
    decr_ratio: Annotated[Number, _scaling("The factor it shrinks by (0.5).", "X")] = None,
    data: common.Data = None,
    probe: Annotated[
        bool | None,
        typer.Option(help="Without --data, run on synthetic inputs (on).", show_default=False),
    ] = None,
    headroom: common.Headroom = None,
    device: Annotated[
        str | None, typer.Option(help="Where ranges are measured: auto, cuda, webgpu or cpu.")
    ] = None,
    plugin: common.Plugins = None,
    report: common.HtmlReport = None,
    print_pipeline: common.PrintPipeline = False,
    as_json: common.AsJson = False,
) -> None:
    """Compile a model into a training step: forward, backward, loss scaling and update."""
    flags = dict(locals())
    from ampc.cli.compile_job import run

    run(flags)
