"""ONNX Runtime's own attention ops, which keep scores and weights in 16 bits.

On CUDA that is their path for a length that no fused kernel takes, and so the worse one.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, operand, results
from ampc.graph.shapes.dims import dims_of
from ampc.targets.arithmetic import IN_FP32, Arithmetic, Kernel

Product = Callable[[Kernel, Tensor, Tensor], Tensor]

_BIAS = 5


def in_fp32(k: Kernel, left: Tensor, right: Tensor) -> Tensor:
    return k.wide.MatMul(left, right)


def arithmetic(node: ir.Node, product: Product, rounds_masked_scores: bool) -> Arithmetic:
    """For the forms that ampc builds. Any other is taken to work in fp32 inside."""
    present = {index for index in range(len(node.inputs)) if operand(node, index) is not None}
    is_plain = (
        present - {_BIAS} == {0, 1, 2}
        and len(results(node)) == 1
        and attribute(node, "scale")
        and node.attributes.keys() <= {"num_heads", "scale", "unidirectional"}
        and all(dims_of(node.inputs[index]) for index in present)
    )

    def formula(k: Kernel) -> Tensor:
        b = k.wide
        query, key, value = (_by_head(k, x) for x in _operands(k, product))
        scores = product(k, query, b.Transpose(key, perm=[0, 1, 3, 2])) * k.attribute("scale")
        scores = b.wrap(k.round(scores))
        if (bias := k.optional(_BIAS)) is not None:
            scores = b.wrap(k.round(scores + bias)) if rounds_masked_scores else scores + bias
        if k.attribute("unidirectional"):
            seen = b.Trilu(b.Expand(1.0, b.Shape(scores, start=2)), upper=0)
            scores = b.Where(seen > 0.0, scores, float("-inf"))
        weights = b.wrap(k.round(b.Softmax(scores, axis=-1)))
        return b.Reshape(b.Transpose(product(k, weights, value), perm=[0, 2, 1, 3]), [0, 0, -1])

    return Arithmetic(formula) if is_plain else IN_FP32


def _operands(k: Kernel, product: Product) -> list[Tensor]:
    first, second, third = (k.wide.wrap(k.operand(index)) for index in range(3))
    if k.node.op_type == "MultiHeadAttention":
        return [first, second, third]
    packed = k.round(product(k, first, second)) + third
    return k.wide.multi("Split", 3, packed, axis=-1, num_outputs=3)


def _by_head(k: Kernel, x: Tensor) -> Tensor:
    if len(dims_of(x.value) or ()) == 4:
        return x
    split = k.wide.Reshape(x, [0, 0, k.attribute("num_heads"), -1])
    return k.wide.Transpose(split, perm=[0, 2, 1, 3])
