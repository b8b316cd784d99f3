"""The options of the passes that make a training step."""
# ruff: noqa: RUF009 (each call gives a dataclass field)

import functools
import math
import os
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from ampc.support.config import as_names, as_table
from ampc.support.errors import AmpcError, require_count, require_number
from ampc.support.options import precision
from ampc.support.options.lora import lora_table
from ampc.support.options.model import option
from ampc.support.scripts import split_reference

DEFAULT_LOSS = "loss"
MODEL_SUFFIX = ".onnx"
ADAPTING = "Adapters and heads"

# The scale and its ratios are float32 numbers in a step, and must hold once rounded to that.
_SMALLEST, _LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127
_ABOVE_ONE, _BELOW_ONE = 1 + 2.0**-24, 1 - 2.0**-25

_model = functools.partial(option, panel="Loss and parameters")
_scaling = functools.partial(option, panel="Loss scaling")


def _pairs(value: Any, name: str) -> dict[str, str]:
    pairs = as_table(value, name) if value else {}
    if not all(isinstance(item, str) for pair in pairs.items() for item in pair):
        raise AmpcError(f"{name} must map names to names, not {value!r}")
    return pairs


def _int32(value: Any, name: str, least: int = 1) -> int:
    require_count(name, value, least)
    require_number(name, value, lambda number: number < 2**31, "below 2**31")
    return int(value)


def _class_counts(value: Any, name: str) -> dict[str, int]:
    counts = {}
    for output, given in (as_table(value, name) if value else {}).items():
        count = int(given) if isinstance(given, str) and given.isdecimal() else given
        counts[str(output)] = _int32(count, f"the number of classes of {name} {output!r}")
    return counts


def _loss(value: Any, name: str) -> Any:
    if isinstance(value, str | os.PathLike) or hasattr(value, "graph") or hasattr(value, "nodes"):
        return value
    raise AmpcError(
        f"{name} must be a tensor's name or KIND:OUTPUT, not {value!r}; or give a model"
    )


def _class_weights(value: Any, name: str) -> tuple[float, ...]:
    """Numbers, or text in which commas separate them."""
    items = value.tolist() if hasattr(value, "tolist") else value
    try:
        if isinstance(items, dict | set):
            raise TypeError
        texts = [items] if isinstance(items, str) else map(str, items)
        weights = tuple(float(word) for text in texts for word in text.split(","))
    except (TypeError, ValueError):
        raise AmpcError(f"{name} must be a list with a number for each class") from None
    if weights and not (all(0 <= x <= _LARGEST for x in weights) and math.fsum(weights) > 0):
        raise AmpcError(f"{name} must be finite and at least 0, and not all 0")
    return weights


@dataclass(frozen=True)
class ImportTraining:
    loss: str | Any = _model(
        DEFAULT_LOSS,
        "A tensor; cross_entropy:, causal_lm:, mse:, l1: or bce_with_logits: and an output; "
        "or a second model's .onnx file.",
        read=_loss,
        file_suffix=MODEL_SUFFIX,
        metavar="LOSS",
    )
    weights: Any = _model(
        None,
        "Starting values: .npz, .safetensors, an adapter's folder or an ORT checkpoint.",
        files="one",
        metavar="FILE",
    )
    grad: dict[str, str] = _model(
        {}, "A gradient that the model computes.", read=_pairs, metavar="P=TENSOR"
    )
    state: dict[str, str] = _model(
        {}, "An input that the model updates.", read=_pairs, metavar="IN=OUT"
    )
    lora: tuple[str, ...] | Any = option(
        None,
        "Train low-rank adapters on these modules, and freeze the rest.",
        read=lora_table,
        metavar="GLOB",
        panel=ADAPTING,
    )
    new_head: dict[str, int] = option(
        {},
        "Replace an output's last layer, for N classes.",
        read=_class_counts,
        metavar="OUTPUT=N",
        panel=ADAPTING,
    )
    head_on: str | None = option(
        None, "Add the new head on this tensor instead.", metavar="TENSOR", panel=ADAPTING
    )


@dataclass(frozen=True)
class ChooseParameters:
    train: tuple[str, ...] = _model((), "Train only these weights.", read=as_names, metavar="GLOB")
    freeze: tuple[str, ...] = _model(
        (), "Do not train these weights.", read=as_names, metavar="GLOB"
    )


@dataclass(frozen=True)
class AttachLoss:
    ignore_index: int | None = _model(
        None,
        "A label that does not count (-100).",
        read=functools.partial(_int32, least=-(2**31)),
        metavar="N",
    )
    label_smoothing: Annotated[float, Interval(ge=0, le=1)] = _model(
        0.0, "For cross-entropy.", must="from 0 to 1", metavar="X"
    )
    class_axis: int = _model(-1, "The axis that holds the classes.", metavar="N")
    class_weights: tuple[float, ...] = _model(
        (), "A weight for each class.", read=_class_weights, metavar="X,X,..."
    )
    stop_gradient: tuple[str, ...] = _model(
        (), "Tensors or nodes that pass no gradient back.", read=as_names, metavar="GLOB"
    )
    keep_cache: bool = _model(False, "Take a decoder's cache from the batch; it is empty if not.")


@dataclass(frozen=True)
class CheckLabels:
    data: Any = option(None, "Batches with labels.", files="several", metavar="FEEDS...")


def _callbacks(value: Any, name: str) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    for item in items:
        is_text = isinstance(item, str | os.PathLike)
        if not (callable(item) or (is_text and all(split_reference(os.fspath(item))))):
            raise AmpcError(f"{name} must be functions or FILE.py:NAME, not {item!r}")
    return items


@dataclass(frozen=True)
class CallBack:
    callbacks: Any = _model(
        (),
        "A function of each parameter's name and gradient, which may replace that.",
        read=_callbacks,
        files="several",
        flag="--callback",
        metavar="FILE.py:NAME",
    )


@dataclass(frozen=True)
class Backward:
    scaled: bool | None = option(None, "Start from the loss scale (as the dtype needs).")


@dataclass(frozen=True)
class ScaleLoss:
    use_dynamic_loss_scaling: bool | None = _scaling(
        None,
        "Adapt the scale (on in fp16).",
        flag="--dynamic-loss-scaling/--no-dynamic-loss-scaling",
    )
    init_loss_scaling: Annotated[float, Interval(ge=_SMALLEST, le=_LARGEST)] | None = _scaling(
        None,
        "The first scale (65536 in fp16).",
        must="above 0 and within float32's range",
        metavar="X",
    )
    incr_every_n_steps: int = _scaling(2000, "Good steps to grow it.", read=_int32, metavar="N")
    decr_every_n_nan_or_inf: int = _scaling(1, "Overflows to shrink it.", read=_int32, metavar="N")
    incr_ratio: Annotated[float, Interval(gt=_ABOVE_ONE, le=_LARGEST)] = _scaling(
        2.0, "The factor it grows by.", must="above 1", metavar="X"
    )
    decr_ratio: Annotated[float, Interval(gt=0, lt=_BELOW_ONE)] = _scaling(
        0.5, "The factor it shrinks by.", must="between 0 and 1", metavar="X"
    )
    master_grad: bool = option(False, "Sum gradients in fp32.", panel=precision.PANEL)


@dataclass(frozen=True)
class Recompute:
    recompute: bool = _model(False, "Save memory: compute activations again for the backward pass.")


@dataclass(frozen=True)
class Update:
    optimizer: Any = option("adamw", "One of ampc.optim's, its name, or a table of its settings.")
    master_weight: bool = option(True, "At O2, keep fp32 weights too.", panel=precision.PANEL)
