"""Declaring a step's state: inputs with starting values, and the outputs that follow them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import make_input


class State:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.starts: dict[str, Any] = {}
        self.outputs: dict[str, str] = {}
        self.counters: dict[str, str] = {}

    def add(self, name: str, start: Any) -> Tensor:
        """A new input, which starts as an ``ir`` tensor or a numpy scalar."""
        tensor = ir.Tensor(np.asarray(start)) if isinstance(start, np.generic) else start
        added = self.b.input(name, tensor.dtype, tensor.shape.numpy())
        self.starts[added.name] = tensor
        return added

    def counter(self, role: str, start: np.generic) -> Tensor:
        added = self.add(role, start)
        self.counters[role] = added.name
        return added

    def adopt(self, value: ir.Value, start: Any) -> Tensor:
        """Make state of an input that the graph has already."""
        adopted = self.b.wrap(make_input(self.b.graph, value))
        self.starts[adopted.name] = start
        return adopted

    def advance(self, now: Tensor, then: Tensor | None = None) -> Tensor:
        """Say what ``now`` is in the next step: ``then``, or else the same."""
        output = self.b.output(then or now, f"{now.name}/next")
        output.value.shape = now.value.shape
        self.outputs[now.name] = output.name
        return output
