"""The module that each layer was in PyTorch, even after a quantizer has replaced its node."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ampc.graph.query import name_of, nodes
from ampc.training.importers import fx_record, torch_script
from ampc.training.importers.origins import Origin, leaf_of, module_of

_WEIGHT = re.compile(r"(\w+(?:\.\w+)*?)(?:\.MatMul)?\.q?weight\w*")


class Modules:
    def __init__(self, model: ir.Model, origins: Mapping[str, Origin]) -> None:
        self._model, self._origins = model, origins
        self._by_scope = torch_script.module_finder(model)

    def of(self, node: ir.Node, stored: ir.Value) -> str:
        """The path of the layer in which ``node`` reads its weight; failing that, some name."""
        name, origin = name_of(stored), self._origins.get(name_of(stored))
        running = fx_record.modules_of(node)[-1] or self._by_scope(node, stored)
        paths = origin.paths if origin else fx_record.replaced_by(self._model, stored)
        owners = [module_of(path) for path in paths if leaf_of(path) == "weight"]
        named = _WEIGHT.fullmatch(name)
        owners = list(filter(None, owners)) or ([named.group(1)] if named else [])
        # A tied weight has several owners, or is named after another layer.
        is_tied = len(owners) > 1 or len(stored.uses()) > 1
        if running and (not owners or (is_tied and (running in owners or len(owners) == 1))):
            return running
        return owners[-1] if owners else name


def wrapper_path(model: ir.Model, modules: Collection[str]) -> str:
    """The path of the transformers model, if a module was wrapped around it for the export."""
    members = nodes(model.graph)
    if fx_record.signature(model.graph):
        found = (fx_record.module_of_package(node, "transformers") for node in members)
        return next((path for path in found if path is not None), "")
    # The legacy exporter records no classes. A wrapper is then known by having one child.
    stored = (name_of(value) for value in model.graph.initializers.values())
    paths = [*modules, *(found.group(1) for found in map(_WEIGHT.fullmatch, stored) if found)]
    heads = {tuple(path.split(".")[:2]) for path in paths}
    children = {head[0] for head in heads}
    is_wrapper = len(children) == 1 and all(len(h) == 2 and not h[1].isdigit() for h in heads)
    return children.pop() if is_wrapper and len(heads) > 1 else ""
