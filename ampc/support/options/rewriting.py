"""The options of the passes that rewrite the fp32 graph."""
# ruff: noqa: RUF009 (each call gives a dataclass field)

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge

from ampc.support.config import as_names, as_table
from ampc.support.errors import AmpcError
from ampc.support.options.model import option
from ampc.support.options.precision import ApplyPlan
from ampc.support.settings import choose

_TYPES = {
    "fp32": "FLOAT", "fp16": "FLOAT16", "bf16": "BFLOAT16",
    **{word: word.upper() for word in ("bool", "int8", "uint8", "int32", "int64")},
}  # fmt: skip
_TYPE_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def operand_types(text: str) -> tuple[str, str] | tuple[list[str], list[str]]:
    """ONNX's names for the types of operands and of results: one for all floats, or one each."""

    def names(part: str) -> list[str]:
        return [_TYPES[choose("type", word, _TYPES, _TYPE_ALIASES)] for word in part.split(",")]

    operands, colon, results = text.partition(":")
    if colon:
        return names(operands) if operands.strip() else [], names(results)
    name, *others = names(text)
    if others or "FLOAT" not in name:
        raise AmpcError(
            f"{text!r} must be one float type, or the operands' and the results' types, "
            "as in fp16,int32:fp16"
        )
    return name, name


def _custom_ops(value: Any, name: str) -> dict[str, str]:
    table = as_table(value, name)
    for op, text in table.items():
        if not isinstance(op, str) or not isinstance(text, str):
            raise AmpcError(f"{name} must map ops to types, as in {{'MyOp': 'fp16'}}")
        operand_types(text)
    return table


@dataclass(frozen=True)
class MaxOpset:
    max_opset: Annotated[int, Ge(7)] | None = option(
        None, "For an older runtime: bounds the opset, and the IR version with it.",
        must="a whole number of at least 7", metavar="N",
    )  # fmt: skip


@dataclass(frozen=True)
class Normalize(MaxOpset):
    custom_ops: dict[str, str] = option(
        {}, "The types that a plugin's op takes: fp16, or each as in fp16,int32:fp16.",
        read=_custom_ops, flag="--custom-op", metavar="OP=TYPES",
    )  # fmt: skip
    fold_weights: bool = option(
        False, "Make constants of the weights that are also inputs.", flag="--fold-weights"
    )


@dataclass(frozen=True)
class KeepOpset(MaxOpset):
    keep_opset: bool = option(False, "Never raise the model's opset.", flag="--keep-opset")


@dataclass(frozen=True)
class Without:
    without_rewrites: tuple[str, ...] = option(
        (), "Leave out the rewrite of this name.", read=as_names, flag="--without-rewrite",
        metavar="NAME",
    )  # fmt: skip


@dataclass(frozen=True)
class Rescale(Without, ApplyPlan):
    """With a plan, it repeats what was done when that was saved."""


@dataclass(frozen=True)
class Fuse(KeepOpset, Without):
    standard_ops: bool = option(
        False, "Add no op outside the ONNX standard.", flag="--standard-ops"
    )


@dataclass(frozen=True)
class SelectMasks(Without):
    pass


@dataclass(frozen=True)
class Legalize(KeepOpset, Without):
    pass


@dataclass(frozen=True)
class Simplify(Without):
    pass
