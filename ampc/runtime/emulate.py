"""A target's 16-bit arithmetic, on a provider that only computes in fp32.

The CPU provider widens 16-bit nodes and drops the casts between them, which hides overflow. Here
every node is made fp32, and each 16-bit value is followed by a Cast down and a Cast up, which
ONNX Runtime keeps. That models a kernel that works in fp32 inside. For any other, the target gives
a formula that rounds where the kernel does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.autodiff.expand import expand
from ampc.graph import ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import (
    copy_model,
    fresh_name,
    hand_over_name,
    prune,
    set_attribute,
    set_element_type,
    take_over,
    value_like,
)
from ampc.graph.opset import obstacle, opset_of, raise_opset
from ampc.graph.query import (
    attribute,
    describe,
    element_type,
    nodes,
    op_name,
    operands,
    results,
    values,
)
from ampc.graph.tensors import FLOAT, LOW, convert_array, retyped
from ampc.support.errors import AmpcError
from ampc.targets import Target
from ampc.targets.arithmetic import Arithmetic, Formula, Holds, Kernel

DITHER = "ampc/dither"
_OPSET_OF_FORMULAS = 18


def holds_low(model: ir.Model) -> bool:
    return any(element_type(value) in LOW for value in values(model.graph))


def emulated(model: ir.Model, target: Target, dithered: bool = False) -> ir.Model:
    """A copy in fp32 that rounds wherever ``target`` would, in running ``model``.

    Names are kept. 16-bit inputs and outputs become fp32, and such inputs are rounded on entry.
    ``dithered`` adds the input ``DITHER``, a factor that results are multiplied by while they are
    rounded. Any factor but 1 moves the grid, and so draws other rounding errors of the same size.
    """
    copy = copy_model(model)
    formulas = _formulas(copy, target)
    dither = Builder(copy).input(DITHER, FLOAT, []).value if dithered else None
    low = {v: dtype for v in values(copy.graph) if (dtype := element_type(v)) and dtype in LOW}
    for value in low:
        set_element_type(value, FLOAT)
        if value.const_value is not None:
            value.const_value = retyped(value.const_value, FLOAT)
    for node in nodes(copy.graph):
        rounded = {value: low[value] for value in node.outputs if value in low}
        if not rounded:
            continue
        _widen_attributes(node)
        if node in formulas:
            dtype = rounded.pop(node.outputs[0])
            rounded[_substitute(copy, node, formulas[node], dtype, dither)] = dtype
        if op_name(node) not in ops.EXACT or attribute(node, "reduction", "none") != "none":
            for value, dtype in rounded.items():
                _round_result(copy, value, dtype, dither)
    _round_inputs(copy, low)
    if formulas:
        prune(copy.graph)
    return copy


def _special(model: ir.Model, target: Target) -> dict[ir.Node, Arithmetic]:
    low = (
        node for node in nodes(model.graph) if element_type(next(iter(results(node)), None)) in LOW
    )
    found = ((node, target.arithmetic(node)) for node in low)
    return {node: how for node, how in found if how.formula or Holds.EVERY_STEP in how.holds}


def _formulas(model: ir.Model, target: Target) -> dict[ir.Node, Formula]:
    """Those that ``model`` needs. Raises it to their opset, and writes out its stepwise ops."""
    found = _special(model, target)
    if found and opset_of(model) < _OPSET_OF_FORMULAS:
        if why := obstacle(model, _OPSET_OF_FORMULAS):
            raise AmpcError(
                f"the 16-bit {describe(next(iter(found)))} cannot be emulated, since {why}; "
                "export the model at a newer opset"
            )
        raise_opset(model, _OPSET_OF_FORMULAS)
        found = _special(model, target)
    for node, how in found.items():
        if how.formula is None and all(value.shape is not None for value in operands(node)):
            expand(model, node, lambda _: None)
    return {node: how.formula for node, how in found.items() if how.formula}


class _Rounding(Builder):
    def __init__(self, wide: Builder, dtype: ir.DataType) -> None:
        super().__init__(wide.model, before=wide.before, prefix=wide.prefix)
        self._wide, self._dtype, self.built = wide, dtype, wide.built

    def multi(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        made = super().multi(op_type, count, *inputs, **attributes)
        if op_type in ops.EXACT or made[0].dtype != FLOAT:
            return made
        return [self.wrap(self._wide.wrap(x).cast(self._dtype).cast(FLOAT)) for x in made]

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Tensor:
        if dtype == FLOAT or (dtype is None and isinstance(data, float)):
            return super().constant(convert_array(np.asarray(data), self._dtype), FLOAT)
        return super().constant(data, dtype)


def kernel_of(
    node: ir.Node, dtype: ir.DataType, wide: Builder, dither: ir.Value | None = None
) -> Kernel:
    """What a formula needs to build the node's 16-bit kernel with ``wide``."""
    factor = wide.constant(1.0) if dither is None else wide.wrap(dither)
    return Kernel(node, dtype, wide, _Rounding(wide, dtype), factor)


def _substitute(
    model: ir.Model, node: ir.Node, formula: Formula, dtype: ir.DataType, dither: ir.Value | None
) -> ir.Value:
    """The node stays for as long as its other results are read."""
    wide = Builder(model, before=node, prefix=f"{node.name}/kernel")
    result = formula(kernel_of(node, dtype, wide, dither)).value
    result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
    take_over(model, node.outputs[0], result)
    return result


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


def _round_inputs(model: ir.Model, low: Mapping[ir.Value, ir.DataType]) -> None:
    entry = Builder(model, before=next(iter(model.graph), None))
    for value in model.graph.inputs:
        if value in low and isinstance(value.type, ir.TensorType) and (uses := value.uses()):
            entered = entry.wrap(value).cast(low[value]).cast(FLOAT)
            for reader, index in uses:
                reader.replace_input_with(index, entered.value)


def _round_result(
    model: ir.Model, value: ir.Value, dtype: ir.DataType, dither: ir.Value | None
) -> None:
    last = value.producer()
    if last is None or type(value.type) is not ir.TensorType:
        return
    rounded = value_like(value, "")
    hand_over_name(model, value, rounded, "/exact")
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)

    def add(
        op: str, kind: ir.DataType, *inputs: ir.Value, into: ir.Value | None = None
    ) -> ir.Value:
        name = fresh_name(model, f"{rounded.name}/round")
        result = into or ir.val(name, kind, value.shape)
        attributes = {"to": int(kind)} if op == "Cast" else {}
        added.append(ir.node(op, inputs, attributes, outputs=[result], name=name))
        return result

    def rounding(x: ir.Value, into: ir.Value | None = None) -> ir.Value:
        return add("Cast", FLOAT, add("Cast", dtype, x), into=into)

    added: list[ir.Node] = []
    if dither is None:
        rounding(value, into=rounded)
    else:
        moved = add("Div", FLOAT, rounding(add("Mul", FLOAT, value, dither)), dither)
        # No input gives a mask's ones an error, and a moved grid would give all of them the same.
        is_exact = add("Equal", ir.DataType.BOOL, rounding(value), value)
        add("Where", FLOAT, is_exact, value, moved, into=rounded)
    last.append(added)
