"""Type variables: which operands of an op must agree, and which types each may have."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import onnx
import onnx_ir as ir

_TENSOR_NAMES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType}


@dataclass(frozen=True, eq=False)
class Signature:
    """One version of an op. A variadic last operand repeats its type variable."""

    since: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[str]]
    mixed: frozenset[str] = frozenset()
    """Variables of variadic operands that need not agree with each other."""
    input_counts: range = range(2**31)

    def input_variable(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else ""

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)] if self.outputs else ""

    def allows(self, variable: str, type_name: str) -> bool:
        """An operand with no variable is named by its one type."""
        return type_name in self.allowed.get(variable, (variable,))


def signature_of(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    """None for an op that neither ONNX nor ONNX Runtime defines."""
    return signature(node.domain, node.op_type, opsets.get(node.domain, 1))


@functools.cache
def onnx_schema(domain: str, op_type: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    schema = onnx_schema(domain, op_type, opset)
    if schema is not None:
        parameters = (*schema.inputs, *schema.outputs)
        return Signature(
            schema.since_version,
            tuple(parameter.type_str for parameter in schema.inputs),
            tuple(parameter.type_str for parameter in schema.outputs),
            {c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints},
            frozenset(p.type_str for p in parameters if not p.is_homogeneous),
            range(schema.min_input, schema.max_input + 1),
        )
    entry = _runtime_ops().get(f"{domain}.{op_type}" if domain else op_type)
    if entry is None:
        return None
    allowed = {variable: frozenset(types) for variable, types in entry["types"].items()}
    return Signature(entry["since"], tuple(entry["inputs"]), tuple(entry["outputs"]), allowed)


def runtime_op_names() -> list[str]:
    """The ops that ONNX Runtime adds to the standard."""
    return list(_runtime_ops())


@functools.cache
def _runtime_ops() -> dict[str, Any]:
    text = resources.files(__package__).joinpath("runtime_ops.json").read_text(encoding="utf-8")
    ops: dict[str, Any] = json.loads(text)["ops"]
    return ops


def type_name(kind: Any, element: ir.DataType | None = None) -> str | None:
    """A type as schemas spell it, such as ``seq(tensor(float))``, optionally with a new element."""
    if type(kind) is ir.TensorType:
        return _TENSOR_NAMES[element or kind.dtype]
    if kind is None:
        return None
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        inner = type_name(kind.elem_type, element)
        wrapper = "seq" if isinstance(kind, ir.SequenceType) else "optional"
        return inner and f"{wrapper}({inner})"
    return None


def tensor_type(name: str) -> ir.TensorType | None:
    """The inverse of ``type_name``, for tensors."""
    dtype = ir.DataType.__members__.get(name.removeprefix("tensor(").removesuffix(")").upper())
    return None if dtype is None else ir.TensorType(dtype)
