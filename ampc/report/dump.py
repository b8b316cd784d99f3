"""A model as text, whole or as a diff, for looking between passes."""

from __future__ import annotations

import difflib
import zlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ampc.graph.query import element_type, name_of, op_name
from ampc.graph.tensors import dtype_name

_MOST_SHOWN = 8
_MOST_SUMMED = 2**20  # larger weights stay on disk
_INDENT = "  "


def model_text(model: ir.Model) -> list[str]:
    """One line for each input, weight and node, so that a diff shows only what changed."""
    opsets = (f"opset {domain or 'ai.onnx'} {n}" for domain, n in model.opset_imports.items())
    functions = (f"function {f.domain}.{f.name}" for f in model.functions.values())
    return [*opsets, *functions, *_graph_lines(model.graph)]


def diff(before: list[str], after: list[str], name: str) -> list[str]:
    return list(difflib.unified_diff(before, after, f"before {name}", f"after {name}", lineterm=""))


def _graph_lines(graph: ir.Graph) -> Iterator[str]:
    yield from (f"input {_typed(value)}" for value in graph.inputs)
    for value in graph.initializers.values():
        yield f"weight {_typed(value)} = {_contents(value.const_value)}"
    for node in graph:
        yield from _node_lines(node)
    yield from (f"output {_typed(value)}" for value in graph.outputs)


def _node_lines(node: ir.Node) -> Iterator[str]:
    attributes = node.attributes.values()
    bodies = [item for item in attributes if item.type == ir.AttributeType.GRAPH]
    arguments = ["_" if value is None else name_of(value) for value in node.inputs]
    arguments += [f"{item.name}={_setting(item)}" for item in attributes if item not in bodies]
    results = ", ".join(_typed(value) if value.name else "_" for value in node.outputs)
    label = f"  # {node.name}" if node.name else ""
    yield f"{results} = {op_name(node)}({', '.join(arguments)}){label}"
    for body in bodies:
        yield f"{_INDENT}{body.name}:"
        yield from (2 * _INDENT + line for line in _graph_lines(body.as_graph()))


def _typed(value: ir.Value) -> str:
    """Shows sizes that are only declared too, as they all are before ``normalize``."""
    dtype, shape = element_type(value), value.shape
    if dtype is None:
        return name_of(value)
    sizes = "" if shape is None else f"[{','.join(map(_size, shape))}]"
    kinds = {ir.SequenceType: "sequence of ", ir.OptionalType: "optional "}
    kind = next((word for kind, word in kinds.items() if isinstance(value.type, kind)), "")
    return f"{name_of(value)}: {kind}{dtype_name(dtype)}{sizes}"


def _size(dim: int | ir.SymbolicDim) -> str:
    return "?" if isinstance(dim, ir.SymbolicDim) and dim.value is None else str(dim)


def _setting(attribute: ir.Attr) -> str:
    if attribute.type == ir.AttributeType.TENSOR:
        return _contents(attribute.value)
    if attribute.type == ir.AttributeType.FLOAT:
        return f"{attribute.value:.7g}"
    value = attribute.value
    is_long = isinstance(value, list | tuple) and len(value) > 2 * _MOST_SHOWN
    return _checksum(repr(value).encode()) if is_long else repr(value)


def _contents(tensor: Any) -> str:
    if tensor is None or tensor.size > _MOST_SUMMED:
        return "{...}"
    if tensor.size <= _MOST_SHOWN:
        return "{" + ", ".join(map(str, tensor.numpy().flat)) + "}"
    is_text = tensor.dtype == ir.DataType.STRING
    return _checksum(repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes())


def _checksum(contents: bytes) -> str:
    return f"{{... crc {zlib.crc32(contents):08x}}}"
