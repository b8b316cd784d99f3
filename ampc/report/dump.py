"""A model as text, whole or as a diff, for looking between passes."""

from __future__ import annotations

import difflib

import onnx
import onnx_ir as ir

from ampc.graph.protos import proto_graphs
from ampc.graph.save import to_skeleton


def model_text(model: ir.Model) -> list[str]:
    """ONNX text, without large weights. Each node's line ends with the types of its results."""
    proto = to_skeleton(model)
    proto.ClearField("metadata_props")
    for graph, _ in proto_graphs(proto.graph):
        graph.ClearField("value_info")
    lines = onnx.printer.to_text(proto).splitlines()
    types = {
        f"[{spelling}]": ", ".join(str(value.type) for value in node.outputs if value.name)
        for node in model.graph.all_nodes()
        for spelling in (node.name, f'"{node.name}"')
    }
    return [part for line in lines for part in _annotated(line, types)]


def _annotated(line: str, types: dict[str, str]) -> list[str]:
    text = line.strip()
    if text.startswith("<") and text.endswith(">") and len(text) > 1:  # initializers, on one line
        return [f"{line[: -len(text)]}{part}" for part in text.replace("}, ", "},\n").splitlines()]
    found = types.get(text.partition("] ")[0] + "]")
    return [f"{line}  # {found}" if found else line]


def diff(before: list[str], after: list[str], name: str) -> list[str]:
    return list(difflib.unified_diff(before, after, f"before {name}", f"after {name}", lineterm=""))
