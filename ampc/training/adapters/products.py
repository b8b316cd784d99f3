"""A model's linear layers: its products with a stored matrix, in floats or quantized."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.quantization import DEQUANTIZERS, QUANTIZERS, is_dynamic_scale
from ampc.graph.query import attribute, nodes, op_name, operands, produced_by
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import Array

_COPIES = ("Identity", "Cast")


@dataclass(frozen=True)
class Product:
    node: ir.Node
    x: ir.Value
    result: ir.Value
    """In floats. A product of integers is followed by the nodes that scale it."""
    stored: ir.Value
    inputs: int
    outputs: int
    position: int = 1
    """The weight's, among the node's operands."""
    is_quantized: bool = False
    has_row_per_output: bool = False
    """Whether ``stored`` is ``[outputs, inputs]``, as in PyTorch, rather than its transpose."""

    @property
    def has_features_last(self) -> bool:
        """Whether ``x`` holds each example in a row, rather than in a column."""
        is_flipped = attribute(self.node, "transA" if self.position else "transB", 0)
        return bool(self.position) != bool(is_flipped)


def find_products(model: ir.Model) -> list[Product]:
    found = (_float_product(node) or _quantized_product(node) for node in nodes(model.graph))
    return [product for product in found if product is not None]


def _float_product(node: ir.Node) -> Product | None:
    if op_name(node) not in ("MatMul", "Gemm"):
        return None
    for position in (1, 0):
        weight, x = operands(node)[position], operands(node)[1 - position]
        dims, stored, turns, is_quantized = static_dims(weight), weight, 0, False
        while step := produced_by(stored, "Transpose", *_COPIES, *QUANTIZERS, *DEQUANTIZERS):
            turns += step.op_type == "Transpose" and list(attribute(step, "perm", [1, 0])) == [1, 0]
            is_quantized |= op_name(step) in DEQUANTIZERS
            stored = operands(step)[0]
        if (
            stored.const_value is None
            or dims is None
            or len(dims) != 2
            or x.const_value is not None
        ):
            continue
        is_flipped = attribute(node, "transB" if position else "transA", 0)
        by_output = bool(position) == bool(is_flipped)
        inputs, outputs = dims[::-1] if by_output else dims
        layout = by_output != bool(turns % 2)
        return Product(
            node, x, node.outputs[0], stored, inputs, outputs, position, is_quantized, layout
        )
    return None


def _quantized_product(node: ir.Node) -> Product | None:
    op = op_name(node).removeprefix("com.microsoft.")
    if op not in ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger"):
        return None
    x, stored = operands(node)[:2]
    sizes = static_dims(stored)
    if op == "MatMulNBits":
        sizes = attribute(node, "K"), attribute(node, "N")
    result = _scaled(node) if op == "MatMulInteger" else node.outputs[0]
    if "Integer" in op:
        if (quantizer := produced_by(x, *QUANTIZERS)) is None:
            return None
        x = operands(quantizer)[0]
    if result is None or sizes is None or len(sizes) != 2 or stored.const_value is None:
        return None
    return Product(node, x, result, stored, sizes[0], sizes[1], is_quantized=True)


def _scaled(node: ir.Node) -> ir.Value | None:
    for cast in node.outputs[0].consumers():
        for reader in cast.outputs[0].consumers() if op_name(cast) == "Cast" else ():
            if op_name(reader) == "Mul" and any(map(is_dynamic_scale, reader.inputs)):
                return reader.outputs[0]
    return None


def on_rows(x: Tensor, layer: Callable[[Tensor], Tensor], width: int) -> Tensor:
    """Apply to a tensor of any rank a layer that takes a matrix, and gives ``width`` columns."""
    b = x.builder
    if len(dims_of(x.value) or ()) == 2:
        return layer(x)
    shape = b.vector(b.shape(x, 0, -1), width)
    return b.Reshape(layer(b.Flatten(x, axis=-1)), shape)


def first_values(name: str, outputs: int, inputs: int) -> Array:
    """A new weight as PyTorch draws it, but the same each time for one name."""
    bound, random = inputs**-0.5, np.random.default_rng(list(name.encode(errors="replace")))
    return random.uniform(-bound, bound, (outputs, inputs)).astype(np.float32)
