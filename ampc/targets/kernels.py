"""Kernel tables. ``cuda.json`` is written by ``scripts/update_runtime_tables.py``."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operand
from ampc.graph.schemas import Signature

_USUAL_ACTIVATIONS = {
    "RNN": {"tanh", "relu"},
    "GRU": {"sigmoid", "tanh"},
    "LSTM": {"sigmoid", "tanh"},
}


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    kernels: Mapping[str, list[Any]] | None = None
    """Per op, a list of ``[since, until, {type variable: float types}]``. None allows all."""
    newest_opset: int | None = None
    runtime_version: str | None = None

    def runs(self, op: str, signature: Signature, types: Mapping[str, str]) -> bool:
        """Whether some kernel takes these float types, by type variable."""
        if not all(signature.allows(variable, name) for variable, name in types.items()):
            return False
        if self.kernels is None:
            return True
        for since, until, allowed in self.kernels.get(op, ()):
            # A kernel with an open end matches only the version of the op that it names.
            if not since <= signature.since <= (until or since):
                continue
            named = [variable for variable in types if variable in allowed]
            if (named or not types) and all(types[v] in allowed[v] for v in named):
                return True
        return False

    def quirk(self, node: ir.Node, dtype: ir.DataType) -> str | None:
        """Why a kernel that is in the table would not run this node in ``dtype``."""
        if self.kernels is None:
            return None
        op = op_name(node)
        reduces = op == "ScatterND" and attribute(node, "reduction", "none") != "none"
        if reduces and dtype == ir.DataType.BFLOAT16:
            return "its bfloat16 kernel fails when given a reduction"
        if op == "BatchNormalization" and attribute(node, "training_mode", 0):
            return "its kernel fails in training mode"
        if op in ("ArgMax", "ArgMin") and attribute(node, "select_last_index", 0):
            return "its kernel does not take select_last_index"
        if op in _USUAL_ACTIVATIONS and _is_unusual_recurrence(node):
            return "cuDNN does not take its activations, clipping or peepholes"
        if op == "ConvTranspose":
            pads = list(attribute(node, "pads", ()))
            if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
                return "its kernel does not take unequal pads"
        return None


def _is_unusual_recurrence(node: ir.Node) -> bool:
    named = {name.lower() for name in attribute(node, "activations", ())}
    extras = ("activation_alpha", "activation_beta", "clip", "input_forget")
    return (
        not named <= _USUAL_ACTIVATIONS[node.op_type]
        or any(attribute(node, name) for name in extras)
        or operand(node, 7) is not None
    )


@functools.cache
def find_target(name: str) -> Target:
    if name == "onnx":
        return Target(name)
    text = resources.files(__package__).joinpath(f"{name}.json").read_text(encoding="utf-8")
    table = json.loads(text)
    newest = max(k[0] for op, kernels in table["ops"].items() if "." not in op for k in kernels)
    return Target(name, table["ops"], newest, table["onnxruntime"])
