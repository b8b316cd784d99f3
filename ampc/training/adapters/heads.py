"""A classifier's last layer, made anew for another number of classes."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import forget_names, fresh_name, remove_node, take_over
from ampc.graph.quantization import DEQUANTIZERS, QUANTIZERS
from ampc.graph.query import (
    attribute,
    describe,
    name_of,
    op_name,
    operand,
    operands,
    produced_by,
    values_by_name,
)
from ampc.graph.shapes.declared import DECLARED, declared_dims
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOAT, Array
from ampc.support.errors import AmpcError, did_you_mean
from ampc.training.adapters.modules import Modules
from ampc.training.adapters.products import Product, find_products, first_values, on_rows
from ampc.training.importers.origins import Kind, Origin, Recovery

_ROUNDING = QUANTIZERS | DEQUANTIZERS
_KEEP_CLASSES = ops.VIEWS | _ROUNDING | ops.named(
    """Cast Dropout Gather GatherND GlobalAveragePool LogSoftmax ReduceMean Relu Resize Sigmoid
    Slice Softmax Transpose"""
)  # fmt: skip
"""The ops that may stand between a last layer and its output."""


def add_head(recovery: Recovery, output: str, classes: int, source: str, module: str) -> list[str]:
    """Give a model that has no head one on ``source``. Returns its parameters."""
    graph = recovery.model.graph
    named = values_by_name(graph)
    if source not in named:
        hint = did_you_mean(source, map(name_of, graph.outputs)) or did_you_mean(source, named)
        raise AmpcError(f"head_on: the model has no tensor {source!r}{hint}")
    if output in named:
        raise AmpcError(f"the model has {output!r} already; leave out head_on to replace its layer")
    b, dims = Builder(recovery.model, prefix=module), dims_of(named[source]) or ()
    width = dims[1 if len(dims) == 4 else -1] if len(dims) in (2, 3, 4) else None
    if named[source].dtype != FLOAT or not isinstance(width, int):
        raise AmpcError(
            f"head_on: {source!r} must be floats shaped [N, D], [N, T, D] or [N, D, H, W], "
            f"with a fixed D, not {list(dims)}"
        )
    x = b.wrap(named[source])
    if len(dims) > 2:
        x = b.Gather(x, 0, axis=1) if len(dims) == 3 else b.Flatten(b.GlobalAveragePool(x))
    weight, bias = _parameters(recovery, module, (classes, width))
    result = b.output(b.Gemm(x, weight, bias, transB=1), output).value
    rows = (declared_dims(graph.inputs[0]) or (None,))[0] if graph.inputs else None
    recovery.model.meta.setdefault(DECLARED, {})[result.name] = ir.Shape([rows, classes])
    return [name_of(value) for value in (weight, bias) if value is not None]


def replace_head(recovery: Recovery, output: str, classes: int) -> list[str]:
    """Replace the layer that gives ``output``. Returns the new parameters."""
    model = recovery.model
    outputs = {name_of(value): value for value in model.graph.outputs}
    if output not in outputs:
        raise AmpcError(
            f"new_head: the model has no output {output!r}{did_you_mean(output, outputs)} "
            "(to add a head, name the tensor that it reads with --head-on)"
        )
    products = {product.result: product for product in find_products(model)}
    tail, layer, has_bias = _last_layer(outputs[output], products)
    product, node = products.get(layer), layer.producer()
    assert node is not None
    stored = product.stored if product else operands(node)[1]
    shape = (product.outputs, product.inputs) if product else static_dims(stored) or ()
    module = Modules(model, recovery.origins).of(product.node if product else node, stored)
    module = output if module == stored.name else module
    has_bias |= operand(node, 5 if node.op_type == "MatMulNBits" else 2) is not None

    b = Builder(model, before=node, prefix=module)
    weight, bias = _parameters(recovery, f"{module}/new", (classes, *shape[1:]), has_bias)
    if product is None:
        new = b.Conv(operands(node)[0], weight, bias, **node.attributes)
    else:
        new = on_rows(b.wrap(product.x), lambda x: b.Gemm(x, weight, bias, transB=1), classes)
    before = dims_of(outputs[output])
    take_over(model, layer, new.value)
    _discard(recovery, layer)
    for step in reversed(tail):
        _adjust(recovery, step, shape[0], classes)
    _declare(model, output, before, shape[0], classes)
    forget_names(model)
    return [_rename(recovery, value, module) for value in (weight, bias) if value is not None]


def _last_layer(
    output: ir.Value, products: dict[ir.Value, Product]
) -> tuple[list[ir.Node], ir.Value, bool]:
    """The nodes after the last layer, from the end; its result; and whether they add a bias."""
    tail, value, has_bias = list[ir.Node](), output, False
    while (node := value.producer()) is not None:
        product = products.get(value)
        if (product and product.position and product.has_features_last) or _is_plain_conv(node):
            return tail, value, has_bias
        computed = [operand for operand in operands(node) if not _is_stored(operand)]
        if op_name(node) == "Add" and len(computed) == 1:
            has_bias = True
        elif op_name(node) not in _KEEP_CLASSES or not computed:
            break
        tail.append(node)
        value = computed[0]
    source = f"the {describe(node)}" if node else "no node"
    raise AmpcError(
        f"new_head: {output.name!r} comes from {source}, not from a linear layer; to add a head "
        f"on top of it, give the head another name, and --head-on {output.name}"
    )


def _is_plain_conv(node: ir.Node) -> bool:
    if op_name(node) != "Conv" or attribute(node, "group", 1) != 1:
        return False
    return _is_stored(operands(node)[1]) and static_dims(operands(node)[1]) is not None


def _is_stored(value: ir.Value) -> bool:
    while node := produced_by(value, *ops.VIEWS, *_ROUNDING, "Cast"):
        value = operands(node)[0]
    return value.const_value is not None


def _parameters(
    recovery: Recovery, module: str, shape: tuple[int, ...], has_bias: bool = True
) -> tuple[ir.Value, ir.Value | None]:
    def add(leaf: str, array: Array) -> ir.Value:
        path = f"{module}.{leaf}"
        return recovery.add(path, array, Origin(Kind.PARAMETER, (path,)))

    weight = add("weight", first_values(module, shape[0], math.prod(shape[1:])).reshape(shape))
    return weight, add("bias", np.zeros(shape[0], np.float32)) if has_bias else None


def _adjust(recovery: Recovery, node: ir.Node, old: int, new: int) -> None:
    """The old bias goes, as does rounding to the old range. A Reshape is given the new count."""
    b, op = Builder(recovery.model, before=node, prefix=name_of(node)), op_name(node)
    if op == "Add" or op in _ROUNDING:
        result, source = node.outputs[0], next(v for v in operands(node) if not _is_stored(v))
        take_over(recovery.model, result, b.Identity(source).value)
        _discard(recovery, result)
    elif op == "Reshape" and (axis := _class_axis(dims_of(node.outputs[0]), old)) is not None:
        target = operands(node)[1]
        node.replace_input_with(1, _with_entry(b.wrap(target), axis, new).value)


def _with_entry(vector: Tensor, index: int, number: int) -> Tensor:
    b = vector.builder
    if vector.value.const_value is not None:
        entries = vector.value.const_value.numpy().tolist()
        return b.constant([*entries[:index], number, *entries[index + 1 :]])
    return b.vector(b.Slice(vector, [0], [index]), number, b.Slice(vector, [index + 1], [2**31]))


def _class_axis(dims: tuple[object, ...] | None, classes: int) -> int | None:
    return max((axis for axis, dim in enumerate(dims or ()) if dim == classes), default=None)


def _declare(
    model: ir.Model, output: str, before: tuple[object, ...] | None, old: int, new: int
) -> None:
    declared = model.meta.get(DECLARED, {}).pop(output, None)
    value = next(value for value in model.graph.outputs if value.name == output)
    value.shape = None
    infer_model(model)
    after = dims_of(value)
    if after is None or before is None or old not in before:
        return
    changed = [axis for axis, dim in enumerate(before) if dim == old and after[axis] == new]
    if not changed:
        raise AmpcError(
            f"new_head: the nodes after the last layer keep {output!r} at {old} classes"
        )
    if declared is not None and len(declared) == len(after):
        dims = [new if axis in changed else dim for axis, dim in enumerate(declared.dims)]
        model.meta[DECLARED][output] = ir.Shape(dims)


def _discard(recovery: Recovery, value: ir.Value) -> None:
    """Remove what only ``value`` needed. Pruning would also take a loss that is no output."""
    node, graph = value.producer(), value.graph
    if graph is None or any(
        v.uses() or v.is_graph_output() for v in (node.outputs if node else [value])
    ):
        return
    if node is not None:
        sources = operands(node)
        remove_node(node)
        for source in sources:
            _discard(recovery, source)
    elif value.is_initializer() and not value.is_graph_input():
        del graph.initializers[name_of(value)]
        recovery.origins.pop(name_of(value), None)


def _rename(recovery: Recovery, value: ir.Value, module: str) -> str:
    """To its path, now that the old layer is gone, unless a tied weight still has that name."""
    path = f"{module}.{name_of(value).rpartition('.')[2]}"
    del recovery.origins[name_of(value)]
    for name, origin in recovery.origins.items():
        others = tuple(other for other in origin.paths if other != path)
        recovery.origins[name] = dataclasses.replace(origin, paths=others or origin.paths)
    value.name = fresh_name(recovery.model, path)
    recovery.origins[name_of(value)] = Origin(Kind.PARAMETER, (path,))
    return name_of(value)
