"""Parsing the metadata that PyTorch's default exporter leaves on a graph."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.io.protos import LEFTOVER_NOTES
from ampc.training.importers.origins import Kind, Origin

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"
_CLASSES = "pkg.torch.onnx.class_hierarchy"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_RULES = "pkg.onnxscript.rewriter.rule_name"
_KINDS = {"PARAMETER": Kind.PARAMETER, "BUFFER": Kind.BUFFER, "CONSTANT_TENSOR": Kind.CONSTANT}
_QUOTED = re.compile(r"'([^']*)'")


@dataclass(frozen=True)
class Call:
    """The PyTorch op that one or more nodes were translated from."""

    name: str
    op: str
    """Such as ``linear``."""
    arguments: tuple[str | None, ...]
    """By position, the name of each that is one tensor."""
    tensors: tuple[str, ...]
    """All that it reads, those in lists too."""

    def argument(self, position: int | None) -> str | None:
        is_given = position is not None and position < len(self.arguments)
        return self.arguments[position or 0] if is_given else None


def signature(graph: ir.Graph) -> dict[str, Origin]:
    """The module's parameters, buffers and constants, by the names under which calls read them."""
    text = graph.metadata_props.get(_SIGNATURE, "").partition("# outputs")[0]
    entries = re.findall(r"^(\w+): (\w+) target='([^']*)'", text, re.MULTILINE)
    # Earlier releases of PyTorch print the signature as its constructor.
    older = re.findall(r"InputKind\.(\w+): \d+>, arg=\w+\(name='(\w+)'\), target='([^']*)'", text)
    entries += [(name, kind, path) for kind, name, path in older]
    return {name: Origin(_KINDS[kind], (path,)) for name, kind, path in entries if kind in _KINDS}


def call_of(node: ir.Node) -> Call | None:
    text = node.metadata_props.get(_CALL, "")
    match = re.match(r"%(\w+) : .*?target=([\w.]+)\]\(args = \((.*)\), kwargs = (.*)", text)
    if match is None:
        return None
    name, target, positional, keywords = match.groups()
    flat = re.sub(r"\[[^\]]*\]|\([^)]*\)", "list", positional)
    words = [word.strip() for word in flat.split(",")]
    return Call(
        name,
        op=target.removeprefix("torch.ops.").removeprefix("aten.").partition(".")[0],
        arguments=tuple(word[1:] if word.startswith("%") else None for word in words),
        tensors=tuple(re.findall(r"%(\w+)", f"{positional} {keywords}")),
    )


def op_of(name: str) -> str:
    """A call's result is named after its op."""
    return re.sub(r"(_\d+)+$", "", name)


def moved(node: ir.Node, module: str, to: str, names: Mapping[str, str]) -> dict[str, str]:
    """The record that ``node`` would have in another module, with other names in its call."""
    call, scopes = node.metadata_props.get(_CALL, ""), node.metadata_props.get(_SCOPES, "")
    return dict(node.metadata_props) | {
        _CALL: re.sub(r"(?<=%)\w+", lambda match: names.get(match[0], match[0]), call),
        _SCOPES: re.sub(rf"(?<='){re.escape(module)}(?=[.'])", lambda _: to, scopes),
    }


def modules_of(node: ir.Node) -> list[str]:
    """The paths of the modules that were running, outermost first."""
    return _QUOTED.findall(node.metadata_props.get(_SCOPES, ""))[:-1] or [""]


def module_of_package(node: ir.Node, package: str) -> str | None:
    """The outermost of those modules whose class is from ``package``."""
    classes = _QUOTED.findall(node.metadata_props.get(_CLASSES, ""))
    pairs = zip(modules_of(node), classes, strict=False)
    return next((path for path, kind in pairs if kind.startswith(f"{package}.")), None)


def replaced_by(model: ir.Model, quantized: ir.Value) -> list[str]:
    """What the weight was folded from that a quantizer replaced with ``NAME_SUFFIX``."""
    notes, name = model.meta.get(LEFTOVER_NOTES, {}), quantized.name or ""
    while name and name not in notes:
        name = name.rpartition("_")[0]
    return _QUOTED.findall(notes.get(name, {}).get(_FOLDED_FROM, ""))


def folded_from(value: ir.Value) -> list[str]:
    """Every tensor, stored or intermediate, that constant folding computed ``value`` from."""
    return _QUOTED.findall(value.metadata_props.get(_FOLDED_FROM, ""))


def padding_row(node: ir.Node) -> int | None:
    """The ``padding_idx`` of an embedding, if it has one."""
    text = node.metadata_props.get(_CALL, "")
    match = re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", text)
    return int(match[1]) if match else None


def lost_zero_bias(node: ir.Node) -> bool:
    return "RemoveOptionalBias" in node.metadata_props.get(_RULES, "")
