"""How If, Loop and Scan pass values in and out of their subgraphs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph.query import attribute, describe, op_name
from ampc.support.errors import AmpcError


class Read(NamedTuple):
    """One place where a value is read: an input of a node, or an output of a graph."""

    owner: ir.Node | ir.Graph
    position: int

    def value(self) -> ir.Value:
        owner = self.owner
        found = (owner.inputs if isinstance(owner, ir.Node) else owner.outputs)[self.position]
        assert found is not None
        return found

    def redirect(self, value: ir.Value) -> None:
        if isinstance(self.owner, ir.Node):
            self.owner.replace_input_with(self.position, value)
        else:
            self.owner.outputs[self.position] = value


@dataclass(frozen=True)
class Tie:
    """Places around a subgraph that must have one element type."""

    reads: tuple[Read, ...]
    defined: tuple[ir.Value, ...]
    carried: bool = False
    """If so, ``reads`` is (initial, body output) and ``defined`` is (body input, final)."""

    def values(self) -> list[ir.Value]:
        return [*(read.value() for read in self.reads), *self.defined]


def ties(node: ir.Node) -> list[Tie]:
    """Empty for any op but If, Loop and Scan."""
    op = op_name(node)
    if op == "If":
        branches = [attribute(node, "then_branch"), attribute(node, "else_branch")]
        if any(branch is None or len(branch.outputs) != len(node.outputs) for branch in branches):
            raise AmpcError(f"{describe(node)} does not match the outputs of its branches")
        return [
            Tie(tuple(Read(branch, index) for branch in branches), (output,))
            for index, output in enumerate(node.outputs)
        ]
    if op not in ("Loop", "Scan"):
        return []
    body = attribute(node, "body")
    # A Loop's inputs begin with a trip count and a condition; its body's outputs with the latter.
    first_input, first_output = (2, 1) if op == "Loop" else (0, 0)
    scanned = attribute(node, "num_scan_inputs", 0)
    if op == "Scan" and body is not None and len(node.inputs) == len(body.inputs) + 1:
        return []  # opset 8, with its sequence lengths: left as it is
    carried = max(len(node.inputs) - first_input - scanned, 0)
    if (
        body is None
        or len(body.inputs) != first_input + carried + scanned
        or not carried <= len(node.outputs) <= len(body.outputs) - first_output
    ):
        raise AmpcError(f"{describe(node)} does not match the inputs and outputs of its body")
    found = [
        Tie(
            (Read(node, first_input + index), Read(body, first_output + index)),
            (body.inputs[first_input + index], node.outputs[index]),
            carried=True,
        )
        for index in range(carried)
    ]
    found += (Tie((Read(node, i),), (body.inputs[i],)) for i in range(carried, carried + scanned))
    found += (
        Tie((Read(body, first_output + index),), (node.outputs[index],))
        for index in range(carried, len(node.outputs))
    )
    return found
