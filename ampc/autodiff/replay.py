"""Runs a subgraph again in the backward pass, with the random numbers that it drew before."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.copying import Copies, copy_graph, copy_node, copy_nodes, fill_graph, start_graph
from ampc.autodiff.rules.random import masked
from ampc.autodiff.saving import SAVED
from ampc.autodiff.shapes import assume_shape
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import set_attribute, value_like
from ampc.graph.ops import is_random
from ampc.graph.query import attribute, name_of
from ampc.graph.shapes.dims import dims_of


def one_iteration(b: Builder, whole: ir.Value, index: Tensor, like: ir.Value) -> Tensor:
    """What ``like`` was in one iteration, from all that were saved."""
    op = "SequenceAt" if isinstance(whole.type, ir.SequenceType) else "Gather"
    return assume_shape(b.op(op, whole, index), like)


def replay(b: Builder, graph: ir.Graph, copies: Copies) -> None:
    """Build ``graph`` again. ``copies`` must hold its inputs and the values that were saved."""

    def substitute(at: Builder, node: ir.Node) -> bool:
        if SAVED in node.meta:
            replay_nested(at, node)
        elif not is_random(node):
            return False
        elif node.op_type == "Dropout":
            x, ratio, training = (at.wrap(copies.get(v) or v) if v else None for v in node.inputs)
            mask = copies[node.outputs[1]]
            assert x and training and mask
            copies[node.outputs[0]] = masked(x, at.wrap(mask), ratio, training).value
        return True

    def replay_nested(at: Builder, node: ir.Node) -> None:
        saved = {inner: copies[outer] or outer for inner, outer in node.meta.pop(SAVED).items()}
        if node.op_type == "If":
            for value, whole in saved.items():
                copies[value] = at.Identity(whole).value
                copies[value].shape = value.shape  # type: ignore[union-attr]
            copy_node(at, node, copies, lambda g: copy_graph(at, g, copies, substitute))
            return
        body = attribute(node, "body")
        inner = start_graph(at, body, copies)
        for value, whole in saved.items():
            if node.op_type == "Loop":
                item = one_iteration(inner, whole, inner.wrap(inner.graph.inputs[0]), value)
            else:
                item = inner.input(f"{value.name}/saved", at.wrap(value).dtype, dims_of(value))
            copies[value] = item.value
        built = fill_graph(inner, body, copies, substitute)
        pattern = node if node.op_type == "Loop" else _scanning_also(node, list(saved.values()))
        copy = copy_node(at, pattern, copies, lambda _: built)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
        if pattern is not node:
            pattern.resize_inputs(0)

    copy_nodes(b, graph, copies, substitute)


def _scanning_also(scan: ir.Node, stacks: list[ir.Value]) -> ir.Node:
    """A node in no graph, which is ``scan`` with more scanned inputs."""
    outputs = [value_like(value, name_of(value)) for value in scan.outputs]
    wider = ir.Node("", "Scan", [*scan.inputs, *stacks], scan.attributes.values(), outputs=outputs)
    set_attribute(wider, "num_scan_inputs", attribute(scan, "num_scan_inputs") + len(stacks))
    for key in ("scan_input_axes", "scan_input_directions"):
        if key in scan.attributes:
            set_attribute(wider, key, [*attribute(scan, key), *[0] * len(stacks)])
    return wider
