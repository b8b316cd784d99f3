"""The query's, the key's and the value's layers as one product, and so their gradients too.

The parameters stay apart, and are joined on every step. That pays only while they are small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operands, produced_by
from ampc.graph.shapes.dims import static_dims
from ampc.rewrite.match import Match
from ampc.rewrite.rule import rewrite
from ampc.rewrite.simplify.heads import FORWARD
from ampc.rewrite.simplify.packed_heads import head_size
from ampc.rewrite.simplify.views import order_of

_LAYERS = 3
_MOST_ELEMENTS = 2**21


@dataclass(frozen=True)
class _Layer:
    nodes: tuple[ir.Node, ...]
    weight: ir.Value
    is_transposed: bool
    bias: ir.Value | None
    width: int
    head_size: int

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def _layer(m: Match, product: ir.Node) -> _Layer | None:
    """A trained layer on the match's input, whose result is only cut into heads and moved."""
    if op_name(product) != "MatMul" or product.inputs[0] is not m["x"]:
        return None
    trained = m.scope.model.meta.get(marks.PARAMETERS, ())
    weight, bias, nodes = operands(product)[1], None, [product]
    dims, flip = static_dims(weight) or (), produced_by(weight, "Transpose")
    if flip is not None and order_of(flip) == [1, 0]:
        weight = operands(flip)[0]
    if len(dims) != 2 or weight.name not in trained:
        return None
    if add := _only_reader(product, "Add"):
        bias = operands(add)[add.inputs[0] is product.outputs[0]]
        if bias.name not in trained or static_dims(bias) != dims[1:]:
            return None
        nodes.append(add)
    view = _only_reader(nodes[-1], "Reshape")
    size = view and head_size(nodes[-1].outputs[0], view.outputs[0])
    if not (view and size and _only_reader(view, "Transpose")):
        return None
    if any(node.graph is not m.scope.model.graph for node in nodes):
        return None
    return _Layer(tuple(nodes), weight, flip is not None, bias, dims[1], size)


def _only_reader(node: ir.Node, op: str) -> ir.Node | None:
    """Besides those of the result's shape, where the result keeps its name."""
    result = node.outputs[0]
    readers = [n for n in result.consumers() if op == "Add" or op_name(n) != "Shape"]
    is_only = len(readers) == 1 and op_name(readers[0]) == op and not result.is_graph_output()
    return readers[0] if is_only else None


def _layers(m: Match) -> list[_Layer]:
    return [layer for node in m["x"].consumers() if (layer := _layer(m, node))]


def _check(m: Match) -> str | None:
    layers = _layers(m) if _layer(m, m.root) else []
    kinds = {(layer.is_transposed, layer.bias is None, layer.head_size) for layer in layers}
    if len(layers) != _LAYERS or len(kinds) != 1:
        return "it is not one of three trained layers alike that give heads"
    if sum(math.prod(static_dims(layer.weight) or ()) for layer in layers) > _MOST_ELEMENTS:
        return "copying the weights would cost more than it saves"
    nodes = [node for layer in layers for node in layer.nodes]
    if len({(marks.role(node), node.meta.get(marks.KEEP_FP32)) for node in nodes}) != 1:
        return "the layers are not marked alike"
    return m.extend(nodes, [layer.result for layer in layers])


@rewrite("pack-layers", FORWARD, lambda op, x, weight: x @ weight, check=_check, opset=13)
def pack_layers(m: Match) -> list[Tensor]:
    m.anchor = m.root  # the first of them, since a sweep goes in running order
    b, layers = m.b, _layers(m)
    weights = [layer.weight for layer in layers]
    if layers[0].is_transposed:
        packed = m.x @ b.Transpose(b.Concat(*weights, axis=0), perm=[1, 0])
    else:
        packed = m.x @ b.Concat(*weights, axis=1)
    if layers[0].bias is not None:
        packed = packed + b.Concat(*(layer.bias for layer in layers), axis=0)
    return b.multi("Split", len(layers), packed, [layer.width for layer in layers], axis=2)
