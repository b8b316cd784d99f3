"""Adding low-rank adapters to a model's linear layers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import Names, take_over
from ampc.graph.query import ancestors, name_of, operands
from ampc.graph.tensors import BOOL, FLOAT
from ampc.step.manifest import Adapter, Adapters
from ampc.support.errors import AmpcError
from ampc.support.options.lora import LoRA
from ampc.support.patterns import select_aliased
from ampc.training.adapters.modules import Modules, wrapper_path
from ampc.training.adapters.products import Product, find_products, first_values, on_rows
from ampc.training.importers.origins import Kind, Origin, Recovery

_LAYER = "MatMul, Gemm or MatMulNBits with a stored weight"

Layers = dict[str, list[Product]]
"""By module. A module that is called more than once has a product for each call."""


def find_layers(recovery: Recovery, roots: Sequence[ir.Value]) -> Layers:
    """The linear layers that ``roots`` depend on."""
    modules, upstream = Modules(recovery.model, recovery.origins), ancestors(roots)
    found: dict[tuple[str, ir.Value], list[Product]] = {}
    for product in find_products(recovery.model):
        is_nested = product.node.graph is not recovery.model.graph
        if product.x.dtype in (FLOAT, None) and (is_nested or product.node in upstream):
            key = modules.of(product.node, product.stored), product.stored
            found.setdefault(key, []).append(product)
    unique = Names()  # a module may multiply by several weights
    return {unique.fresh(module): products for (module, _), products in found.items()}


def targeted(model: ir.Model, layers: Layers, globs: Sequence[str]) -> list[str]:
    if not layers:
        raise AmpcError(f"LoRA needs a {_LAYER}, and the model has none")
    if globs:
        aliases = {module: list(_labels(module, found)) for module, found in layers.items()}
        chosen = select_aliased(globs, aliases, "the LoRA target", _LAYER)
        return [module for module in layers if module in chosen]
    results = {product.result for found in layers.values() for product in found}
    first = list(model.graph.outputs[:1])
    nearest = ancestors(first, stop=results.__contains__)
    last = {*first, *(value for node in nearest for value in operands(node))} & results
    inner = [module for module, found in layers.items() if found[0].result not in last]
    return inner if inner and len(last) == 1 else list(layers)


def _labels(module: str, products: Sequence[Product]) -> Iterator[str]:
    parts = module.split(".")
    yield from (".".join(parts[start:]) for start in range(1, len(parts)))
    yield f"{module}.weight"
    for product in products:
        yield from (name_of(product.stored), name_of(product.node))


def add_adapters(
    recovery: Recovery, layers: Layers, chosen: Collection[str], lora: LoRA
) -> Adapters:
    """``B`` starts at zero, so the model computes what it did."""
    room = {module: min(layers[module][0].inputs, layers[module][0].outputs) for module in chosen}
    if lora.rank > max(room.values()):
        widest = layers[module := max(room, key=room.__getitem__)][0]
        raise AmpcError(
            f"LoRA's rank must be at most {room[module]}, not {lora.rank}: the largest target, "
            f"{module!r}, has {widest.inputs} inputs and {widest.outputs} outputs"
        )
    root, added = wrapper_path(recovery.model, layers), {}
    # A product's operand may be another's result, so the sums take their places only at the end.
    sums: dict[ir.Value, ir.Node] = {}
    for module in chosen:
        first = layers[module][0]
        starts = {
            f"{module}.lora_A.weight": first_values(module, lora.rank, first.inputs),
            f"{module}.lora_B.weight": np.zeros((first.outputs, lora.rank), np.float32),
        }
        down, up = (recovery.add(p, a, Origin(Kind.PARAMETER, (p,))) for p, a in starts.items())
        sums |= {
            p.result: _add_one(recovery.model, p, module, down, up, lora) for p in layers[module]
        }
        results = tuple(name_of(product.result) for product in layers[module])
        added[module] = Adapter(name_of(down), name_of(up), results)
    for result, total in sums.items():
        take_over(recovery.model, result, total.outputs[0])
        total.replace_input_with(0, result)
    return Adapters(lora.rank, lora.alpha, lora.dropout, added, root)


def _add_one(
    model: ir.Model, product: Product, module: str, down: ir.Value, up: ir.Value, lora: LoRA
) -> ir.Node:
    producer, scale = product.result.producer(), lora.alpha / lora.rank
    assert producer is not None
    b = Builder(model, before=producer, prefix=f"{module}.lora")
    x = b.wrap(product.x)
    if lora.dropout:
        x = b.Dropout(x, b.constant(lora.dropout), b.constant(True, BOOL))

    def low_rank(rows: Tensor) -> Tensor:
        return b.Gemm(b.Gemm(rows, down, transB=1, alpha=scale), up, transB=1)

    change = on_rows(x if product.has_features_last else _swapped(x), low_rank, product.outputs)
    b.Add(product.result, change if product.position else _swapped(change))
    producer.append(total := b.built[-1])
    return total


def _swapped(x: Tensor) -> Tensor:
    if x.rank == 1:
        return x
    return x.builder.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
