"""Changing a model's opset in place.

onnx's converter works on protos, so it would hold all weights in memory and drop notes on nodes.
Only the changes of form between opsets 7 and 23 need code; the others just admit more types.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import remove_node, set_attribute, set_element_type, set_inputs
from ampc.graph.query import attribute, describe, nodes, op_name, operand, operands, results
from ampc.graph.schemas import onnx_schema, signature
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.shapes.size import at_least
from ampc.graph.tensors import BOOL, FLOAT, INT64
from ampc.graph.verify import type_fault

HIGHEST_REACHABLE = 23
_OLDEST = 7
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")

Upgrade = Callable[[Builder, ir.Node], None]


RENAMED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
"""What these ops become in a newer opset."""


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]


def landing(model: ir.Model, version: int) -> int:
    """Opset 13 cannot spell every older softmax: its Reshape takes a size of 0 to mean another."""
    softmaxes = (node for node in nodes(model.graph) if op_name(node) in _SOFTMAXES)
    return 14 if version == 13 and any(map(_flattens, softmaxes)) else version


def obstacle(model: ir.Model, version: int) -> str | None:
    """Why the model cannot be raised to ``version``, if it cannot."""
    current = opset_of(model)
    if current >= version:
        return None
    if current < _OLDEST:
        return f"opset {current} is older than {_OLDEST}"
    version = landing(model, version)
    for node in nodes(model.graph):
        since, is_stuck = _DEAD_ENDS.get(node.op_type, (0, None))
        if is_stuck and not node.domain and current < since <= version and is_stuck(node):
            return f"the {describe(node)} has no equivalent from opset {since}"
    return None


def raise_opset(model: ir.Model, version: int) -> None:
    """To ``version``, or to 14 where 13 will not do. Check ``obstacle`` first."""
    current = opset_of(model)
    if current >= version:
        return
    assert version <= HIGHEST_REACHABLE
    version = landing(model, version)
    model.opset_imports[""] = version
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    for node in nodes(model.graph):
        node.version = None
        for since, upgrade in () if node.domain else _UPGRADES.get(node.op_type, ()):
            if current < since <= version:
                upgrade(Builder.replacing(model, node), node)


def _rounds_windows_up(node: ir.Node) -> bool:
    """From opset 22, ONNX counts no pooling window that would begin in the padding."""
    return bool(attribute(node, "ceil_mode", 0))


def restamp_opset(model: ir.Model, version: int) -> bool:
    """Declare an older opset, from 21 on, if every node reads the same there. True if it did."""
    if opset_of(model) <= version:
        return False
    members = nodes(model.graph)
    if not all(node.domain or _fits(node, opset_of(model), version) for node in members):
        return False
    model.opset_imports[""] = version
    for node in members:
        node.version = None
    return True


def _fits(node: ir.Node, current: int, version: int) -> bool:
    old, new = signature("", node.op_type, version), signature("", node.op_type, current)
    if old is None or new is None or old.since == new.since:
        return old is not None
    known = onnx_schema("", node.op_type, version).attributes
    return (
        (old.inputs, old.outputs) == (new.inputs, new.outputs)
        and not _rounds_windows_up(node)
        and all(name in known for name in node.attributes)
        and type_fault(node, {"": version}) is None
    )


def _take(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.pop(name, None)
    return default if found is None else found.value


def _to_inputs(*names: str, dtype: ir.DataType | None = INT64, **defaults: Any) -> Upgrade:
    """Attributes that became the inputs after the first. No ``dtype`` means that input's."""

    def upgrade(b: Builder, node: ir.Node) -> None:
        data = operands(node)[0]
        taken = [_take(node, name, defaults.get(name)) for name in names]
        while taken and taken[-1] is None:
            taken.pop()
        added = [None if v is None else b.constant(v, dtype or data.dtype).value for v in taken]
        set_inputs(node, [data, *added])

    return upgrade


def _pad(b: Builder, node: ir.Node) -> None:
    data = operands(node)[0]
    pads, fill = b.constant(_take(node, "pads"), INT64), _take(node, "value", 0.0)
    set_inputs(node, [data, pads.value, b.constant(fill, data.dtype).value])


def _top_k(b: Builder, node: ir.Node) -> None:
    set_inputs(node, [node.inputs[0], b.constant([_take(node, "k")]).value])


def _rename(_: Builder, node: ir.Node) -> None:
    node.op_type = RENAMED[node.op_type]


def _resize_coordinates(b: Builder, node: ir.Node) -> None:
    set_inputs(node, [node.inputs[0], b.constant([], FLOAT).value, node.inputs[1]])
    set_attribute(node, "coordinate_transformation_mode", "asymmetric")
    if attribute(node, "mode", "nearest") == "nearest":
        # The old op rounded down when enlarging and up when shrinking.
        scales = operands(node)[2].const_value
        shrinks = scales is not None and bool((scales.numpy() < 1).any())
        set_attribute(node, "nearest_mode", "ceil" if shrinks else "floor")


def _resize_is_stuck(node: ir.Node) -> bool:
    if len(node.inputs) > 2:
        return bool(attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn")
    scales = operands(node)[1].const_value
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    return is_nearest and (scales is None or scales.numpy().min() < 1 < scales.numpy().max())


def _resize_omissions(_: Builder, node: ir.Node) -> None:
    for index in (1, 2):
        if static_dims(operand(node, index)) == (0,):
            node.replace_input_with(index, None)


def _flattens(node: ir.Node) -> bool:
    """Before opset 13 a softmax spanned all axes from its own on. Whether those may be several."""
    axis, dims = attribute(node, "axis", 1), dims_of(node.inputs[0])
    return not (axis == -1 or (dims is not None and axis == len(dims) - 1))


def _softmax_axis(b: Builder, node: ir.Node) -> None:
    axis = attribute(node, "axis", 1)
    if not _flattens(node):
        set_attribute(node, "axis", axis)
        return
    x = operands(node)[0]
    flat = b.op(node.op_type, b.Flatten(x, axis=axis), axis=-1)
    result = b.Reshape(flat, b.Shape(x), allowzero=1)
    result.value.shape = node.outputs[0].shape
    b.replace(node.outputs[0], result)
    remove_node(node)


def _split_count(b: Builder, node: ir.Node) -> None:
    """With ``num_outputs``, ONNX Runtime refuses to split an axis that is empty."""
    if operand(node, 1) is not None:
        return
    x, axis, count = b.wrap(operands(node)[0]), attribute(node, "axis", 0), len(node.outputs)
    dims = dims_of(x.value)
    if dims is not None and at_least(dims[axis], 1):
        set_attribute(node, "num_outputs", count)
    else:
        set_inputs(node, [x.value, (b.Gather(b.Shape(x), [axis] * count) / count).value])


def _grid_sample_mode(_: Builder, node: ir.Node) -> None:
    set_attribute(node, "mode", attribute(node, "mode", "bilinear").removeprefix("bi"))


def _dft_axis(b: Builder, node: ir.Node) -> None:
    axis = b.constant(_take(node, "axis", 1)).value
    set_inputs(node, [node.inputs[0], operand(node, 1), axis])


def _group_scales(b: Builder, node: ir.Node) -> None:
    """One scale and bias per group became one per channel."""
    x, *affine = (b.wrap(value) for value in operands(node))
    groups = attribute(node, "num_groups")
    spread = b.vector(groups, b.size(x, 1) / groups)
    expanded = (b.Reshape(b.Expand(b.Unsqueeze(v, [1]), spread), [-1]).value for v in affine)
    set_inputs(node, [x.value, *expanded])


def _dropout_mask(_: Builder, node: ir.Node) -> None:
    for mask in results(node)[1:]:
        set_element_type(mask, BOOL)


def _batch_norm_mode(_: Builder, node: ir.Node) -> None:
    """Before opset 14, more results than one meant training mode."""
    is_training = len(results(node)) > 1
    node.resize_outputs(3 if is_training else 1)
    if is_training:
        set_attribute(node, "training_mode", 1)


def _batch_norm_is_stuck(node: ir.Node) -> bool:
    """The batch's own mean and variance are results no longer."""
    reads_saved = any(value.uses() or value.is_graph_output() for value in node.outputs[3:])
    is_partial = len(results(node)) > 1 and sum(bool(v.name) for v in node.outputs[:3]) < 3
    return reads_saved or is_partial or not attribute(node, "spatial", 1)


def _has_used_extras(node: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


_RESIZE: list[tuple[int, Upgrade]] = [(11, _resize_coordinates), (13, _resize_omissions)]
REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
"""Those whose axes became an input at opset 18. ReduceSum's did at 13."""
_UPGRADES: dict[str, list[tuple[int, Upgrade]]] = {
    "BatchNormalization": [(9, lambda _, n: _take(n, "spatial")), (14, _batch_norm_mode)],
    "Clip": [(11, _to_inputs("min", "max", dtype=None))],
    "DFT": [(20, _dft_axis)],
    "Dropout": [(10, _dropout_mask), (12, _to_inputs("ratio", dtype=FLOAT))],
    "GridSample": [(20, _grid_sample_mode)],
    "GroupNormalization": [(21, _group_scales)],
    "Pad": [(11, _pad)],
    "ReduceSum": [(13, _to_inputs("axes"))],
    "Resize": _RESIZE,
    "RoiAlign": [
        (16, lambda _, n: set_attribute(n, "coordinate_transformation_mode", "output_half_pixel"))
    ],
    "Scatter": [(11, _rename)],
    "Slice": [(10, _to_inputs("starts", "ends", "axes"))],
    "Split": [(13, _to_inputs("split")), (18, _split_count)],
    "TopK": [(10, _top_k)],
    "Upsample": [(9, _to_inputs("scales", dtype=FLOAT)), (10, _rename), *_RESIZE],
    **{op: [(13, _softmax_axis)] for op in _SOFTMAXES},
    **{op: [(13, _to_inputs("axes"))] for op in ("Squeeze", "Unsqueeze")},
    **{f"Reduce{kind}": [(18, _to_inputs("axes"))] for kind in REDUCTIONS},
}
_DEAD_ENDS: dict[str, tuple[int, Callable[[ir.Node], bool]]] = {
    "BatchNormalization": (14, _batch_norm_is_stuck),
    "Dropout": (10, _has_used_extras),
    "Resize": (13, _resize_is_stuck),
    "Scan": (9, lambda _: True),
}
