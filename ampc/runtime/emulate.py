"""True 16-bit rounding on a provider that only computes in fp32.

The CPU provider widens 16-bit nodes and drops the casts between them, which hides overflow. Here
every node is made fp32, and each 16-bit value is followed by a Cast down and a Cast up, which
ONNX Runtime keeps. That models kernels that accumulate in fp32; the CUDA kernels that do not are
rewritten to round where they do.
"""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import (
    copy_model,
    fresh_name,
    hand_over_name,
    remove_node,
    set_attribute,
    set_element_type,
    set_inputs,
    take_over,
    value_like,
)
from ampc.graph.query import attribute, element_type, nodes, op_name, operands, values
from ampc.graph.tensors import FLOAT, LOW, retyped
from ampc.targets import Target

_SEED_RANGE = 2**24  # most ops hold their seed in a float


def holds_low(model: ir.Model) -> bool:
    return any(element_type(value) in LOW for value in values(model.graph))


def emulated(model: ir.Model, target: Target, dithered: bool = False) -> ir.Model:
    """A copy in fp32 that rounds wherever ``model`` holds an fp16 or bf16 value.

    Names are kept. 16-bit inputs and outputs become fp32, and such inputs are rounded on entry.

    ``dithered`` adds a last input, a factor that results are multiplied by while they are rounded.
    Any factor but 1 moves the grid, and so draws other rounding errors of the same size.
    """
    copy = copy_model(model)
    dither = Builder(copy).input("ampc/dither", FLOAT, []).value if dithered else None
    low = {v: dtype for v in values(copy.graph) if (dtype := element_type(v)) and dtype in LOW}
    for value in low:
        set_element_type(value, FLOAT)
        if value.const_value is not None:
            value.const_value = retyped(value.const_value, FLOAT)
    for node in nodes(copy.graph):
        rounded = [value for value in node.outputs if value in low]
        if not rounded:
            continue
        _widen_attributes(node)
        op = op_name(node)
        if op in ("ReduceMean", "ReduceSumSquare") or (
            op == "ScatterND" and attribute(node, "reduction") == "add"
        ):
            _round_inside(copy, node, low[rounded[0]])
        elif op not in ops.EXACT or attribute(node, "reduction", "none") != "none":
            for value in rounded:
                _round_result(copy, value, low[value], dither)
    entry = Builder(copy, before=next(iter(copy.graph), None))
    for value in copy.graph.inputs:
        if value in low and isinstance(value.type, ir.TensorType) and (uses := value.uses()):
            entered = _round(entry.wrap(value), low[value])
            for reader, index in uses:
                reader.replace_input_with(index, entered.value)
    return copy


def seed_random_ops(model: ir.Model, seed: int) -> bool:
    """Give each random op a stream of its own, by its position. False if there are none."""
    random = [node for node in nodes(model.graph) if ops.is_random(node)]
    for index, node in enumerate(random):
        number = (seed * 7919 + index * 104729 + 1) % _SEED_RANGE
        set_attribute(node, "seed", number if node.op_type == "Dropout" else float(number))
    return bool(random)


def _widen_attributes(node: ir.Node) -> None:
    for name, item in list(node.attributes.items()):
        if name in ops.TYPE_ATTRIBUTES and item.value in LOW:
            set_attribute(node, name, int(FLOAT))
        elif item.type == ir.AttributeType.TENSOR and item.value.dtype in LOW:
            node.attributes[name] = ir.AttrTensor(name, retyped(item.value, FLOAT))
        elif item.type == ir.AttributeType.TYPE_PROTO:
            holder = ir.Value(type=item.value.type)
            set_element_type(holder, FLOAT)
            node.attributes[name] = ir.AttrTypeProto(
                name, ir.TypeAndShape(holder.type, item.value.shape)
            )


def _round(x: Tensor, dtype: ir.DataType) -> Tensor:
    return x.cast(dtype).cast(FLOAT)


def _round_result(
    model: ir.Model, value: ir.Value, dtype: ir.DataType, dither: ir.Value | None = None
) -> None:
    last = value.producer()
    if last is None or type(value.type) is not ir.TensorType:
        return
    rounded = value_like(value, "")
    hand_over_name(model, value, rounded, "/exact")
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    steps = [("Cast", dtype), ("Cast", FLOAT)]
    steps = steps if dither is None else [("Mul", FLOAT), *steps, ("Div", FLOAT)]
    for index, (op, kind) in enumerate(steps, 1):
        name = fresh_name(model, f"{rounded.name}/round")
        result = rounded if index == len(steps) else ir.val(name, kind, value.shape)
        if op == "Cast":
            node = ir.node(op, [value], {"to": int(kind)}, outputs=[result], name=name)
        else:
            node = ir.node(op, [value, dither], outputs=[result], name=name)
        last.append(node)
        last, value = node, result


def _round_inside(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> None:
    b = Builder(model, before=node)
    x, result = b.wrap(operands(node)[0]), node.outputs[0]
    if node.op_type == "ScatterND":
        _scatter_one_by_one(b, node, dtype)
        return
    settings = {name: item.value for name, item in node.attributes.items()}
    axes = node.inputs[1:]
    if "axes" in settings and model.opset_imports[""] >= 13:
        axes = [b.constant(list(settings.pop("axes"))).value]
    if node.op_type == "ReduceSumSquare":  # squares in 16 bits
        total = b.ReduceSum(_round(x * x, dtype), *axes, **settings)
    else:  # stores the sum in 16 bits, and then divides
        total = _round(b.ReduceSum(x, *axes, **settings), dtype)
        total = total / (b.Size(x).cast(FLOAT) / b.Size(total).cast(FLOAT))
    node.op_type = "Identity"
    node.attributes.clear()
    set_inputs(node, [total.value])
    _round_result(model, result, dtype)


def _scatter_one_by_one(b: Builder, node: ir.Node, dtype: ir.DataType) -> None:
    """The kernel adds atomically in 16 bits, so every partial sum is rounded."""
    data, indices, updates = (b.wrap(value) for value in operands(node))
    rows = b.Flatten(indices, axis=-1)
    count = b.Slice(b.Shape(rows), [0], [1])
    slice_shape = b.Slice(b.Shape(data), b.Slice(b.Shape(rows), [1], [2]), [2**31])
    items = b.Reshape(updates, b.Concat(count, slice_shape, axis=0))
    body = b.nested("scatter")
    turn = body.Unsqueeze(body.input("turn", ir.DataType.INT64, []), [0])
    body.output(body.input("go", ir.DataType.BOOL, []))
    total, where = body.input("total", FLOAT, None), body.Gather(rows, turn)
    added = _round(body.GatherND(total, where) + body.Gather(items, turn), dtype)
    body.output(body.ScatterND(total, where, added))
    result = b.Loop(b.Squeeze(count), None, data, body=body.graph)
    take_over(b.model, node.outputs[0], result.value)
    remove_node(node)
