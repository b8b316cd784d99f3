"""Adding trained adapters into the weights that they adapt."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.edit import fresh_name, prune, set_attribute, take_over
from ampc.graph.query import attribute, name_of, operands, values
from ampc.graph.tensors import FLOAT, Array, DerivedTensor
from ampc.step.manifest import Adapters
from ampc.training.adapters.products import Product, find_products
from ampc.training.importers.origins import content


def merge_adapters(model: ir.Model, adapters: Adapters) -> None:
    """In a normalized fp32 model. A quantized weight cannot hold the sum, and keeps its adapter."""
    named = {name_of(value): value for value in values(model.graph)}
    products = {product.result: product for product in find_products(model)}
    for adapter in adapters.modules.values():
        sums = [named[name] for name in adapter.results if name in named]
        bases = [products[operands(node)[0]] for total in sums if (node := total.producer())]
        if not bases or any(base.is_quantized for base in bases):
            continue
        up = content(named[adapter.up]) * (adapters.alpha / adapters.rank)
        _add_to_weight(model, bases, up, content(named[adapter.down]))
        for total, base in zip(sums, bases, strict=True):
            take_over(model, total, base.result)
    prune(model.graph)


def _add_to_weight(model: ir.Model, bases: list[Product], up: Array, down: Array) -> None:
    factors = {(attribute(base.node, "alpha", 1.0), base.has_row_per_output) for base in bases}
    if len(factors) == 1 and _readers(bases[0].stored) == {base.node for base in bases}:
        bases[0].stored.const_value = _summed(bases[0], up, down)
        return
    for base in bases:  # a tied weight stays as it is for its other readers
        name, tensor = fresh_name(model, f"{base.stored.name}/merged"), _summed(base, up, down)
        is_flipped = base.has_row_per_output == bool(base.position)
        if base.node.op_type == "Gemm":
            set_attribute(base.node, "transB" if base.position else "transA", int(is_flipped))
        elif is_flipped:
            tensor = ir.Tensor(tensor.numpy().T.copy())
        tensor.name = name
        own = ir.val(name, FLOAT, tensor.shape.numpy(), const_value=tensor)
        model.graph.register_initializer(own)
        base.node.replace_input_with(base.position, own)


def _summed(base: Product, up: Array, down: Array) -> ir.TensorProtocol:
    """Computed when it is written, so that one weight is in memory at a time."""
    old, factor = base.stored.const_value, attribute(base.node, "alpha", 1.0)
    assert old is not None

    def read() -> Array:
        change = up @ down / factor
        total: Array = old.numpy() + (change if base.has_row_per_output else change.T)
        return total

    return DerivedTensor(read, old)


def _readers(value: ir.Value) -> set[ir.Node | None]:
    """Past copies and transposes. None stands for the graph, if it gives one as an output."""
    found: set[ir.Node | None] = {None} if value.is_graph_output() else set()
    for node in value.consumers():
        is_view = node.op_type in ("Identity", "Cast", "Transpose")
        found |= _readers(node.outputs[0]) if is_view else {node}
    return found
