"""Writing a model in an older opset and IR version, for a runtime that loads no newer one."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.edit import prune, remove_node, set_attribute, set_inputs
from ampc.graph.opset import REDUCTIONS, opset_of
from ampc.graph.query import attribute, describe, name_of, nodes, op_name, operand, operands, values
from ampc.graph.schemas import onnx_schema
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.verify import type_fault
from ampc.support.errors import AmpcError

OLDEST_REACHABLE = 13
_FIRST_IR_VERSION = {
    "FLOAT8E8M0": 12, "FLOAT8": 9, "INT4": 10, "UINT4": 10, "FLOAT4": 11, "INT2": 13, "UINT2": 13,
}  # fmt: skip

Downgrade = Callable[[Builder, ir.Node], str | None]
"""Gives a node its older form, or says why it has none."""


def lacks_op(node: ir.Node, current: int, version: int) -> bool:
    """Whether the older opset has no op that means what this standard one does."""
    is_regrouped = node.op_type == "GroupNormalization" and version < 21 <= current
    old, new = (onnx_schema("", node.op_type, opset) for opset in (version, current))
    return not node.domain and (is_regrouped or (old is None and new is not None))


def lower_opset(model: ir.Model, version: int) -> None:
    """Raises if a node has no such form. Ops that the opset lacks must be written out first."""
    current = opset_of(model)
    if version < OLDEST_REACHABLE:
        raise AmpcError(
            f"the model is at opset {current}, and ampc lowers none below {OLDEST_REACHABLE}; "
            f"export it at opset {version}"
        )
    model.opset_imports[""] = version
    for node in nodes(model.graph):
        node.version = None
        if not node.domain and (why := _downgrade(model, node, current)):
            raise AmpcError(
                f"the {describe(node)} cannot be written in opset {version}: {why}; "
                "export the model at that opset, or allow a newer one"
            )
    prune(model.graph)


def bound_ir_version(model: ir.Model, opset: int) -> None:
    """To the version that came with ``opset``, since a runtime of that age loads no newer one."""
    releases = [row for row in onnx.helper.VERSION_TABLE if row[2] >= opset]
    if not releases or model.ir_version <= (bound := max(releases[0][1], 4)):
        return
    for value in values(model.graph):
        name = value.dtype.name if value.dtype else ""
        since = next((v for kind, v in _FIRST_IR_VERSION.items() if name.startswith(kind)), 0)
        if since > bound:
            raise AmpcError(
                f"{name_of(value)!r} is {name.lower()}, which no runtime of opset {opset} reads"
            )
    model.ir_version = bound


def drop_unused_domains(model: ir.Model) -> None:
    """An old runtime refuses a version of a domain that it does not know, even an unused one."""
    for domain in set(model.opset_imports) - {"", *(node.domain for node in nodes(model.graph))}:
        del model.opset_imports[domain]


def _downgrade(model: ir.Model, node: ir.Node, current: int) -> str | None:
    version, op = opset_of(model), op_name(node)
    if lacks_op(node, current, version):
        return "it has no such op"
    for since, downgrade in _DOWNGRADES.get(op, ()):
        if version < since <= current and (why := downgrade(Builder.replacing(model, node), node)):
            return why
    if node.graph is None:
        return None
    old, new = (onnx_schema("", op, opset) for opset in (version, current))
    for name in [name for name in node.attributes if old and name not in old.attributes]:
        if not _is_default(node, name, new):
            return f"it has no attribute {name} there"
        del node.attributes[name]
    if old and any(value is not None for value in node.inputs[old.max_input :]):
        return f"it takes at most {old.max_input} operands there"
    set_inputs(node, node.inputs[: old.max_input if old else None])
    return type_fault(node, {"": version})


def _is_default(node: ir.Node, name: str, schema: onnx.defs.OpSchema) -> bool:
    if name == "dilations":
        return set(attribute(node, name)) == {1}
    default = schema.attributes[name].default_value if name in schema.attributes else None
    if default is None or not default.name:
        return False
    return bool(ir.serde.deserialize_attribute(default).value == attribute(node, name))


def _axes_to_attribute(_: Builder, node: ir.Node) -> str | None:
    given = operand(node, 1)
    axes = [] if given is None else known_ints(given)
    if axes is None:
        return "its axes are known only at run time"
    if axes:
        set_attribute(node, "axes", list(axes))
        node.attributes.pop("noop_with_empty_axes", None)
    set_inputs(node, node.inputs[:1])
    return None


def _split_sizes(b: Builder, node: ir.Node) -> None:
    """Before opset 18, pieces with no sizes had to be equal."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    x, count = b.wrap(operands(node)[0]), len(node.outputs)
    axis, dims = attribute(node, "axis", 0), dims_of(x.value)
    if dims is None or not isinstance(size := dims[axis], int) or size % count:
        length = b.Gather(b.Shape(x), [axis])
        piece = (length + (count - 1)) / count
        sizes = b.Concat(*[piece] * (count - 1), length - piece * (count - 1), axis=0)
        set_inputs(node, [x.value, sizes.value])


def _sliced_shape(b: Builder, node: ir.Node) -> None:
    start, end = attribute(node, "start", 0), attribute(node, "end")
    if start or end is not None:
        whole = b.Shape(operands(node)[0])
        b.replace(node.outputs[0], b.Slice(whole, [start], [2**63 - 1 if end is None else end]))
        remove_node(node)


def _zero_as_a_size(_: Builder, node: ir.Node) -> None:
    shape = known_ints(operands(node)[1])
    if shape is not None and 0 not in shape:
        node.attributes.pop("allowzero", None)


def _grid_sample_mode(_: Builder, node: ir.Node) -> str | None:
    mode = attribute(node, "mode", "linear")
    set_attribute(node, "mode", mode if mode == "nearest" else f"bi{mode}")
    return None if len(dims_of(node.inputs[0]) or range(4)) == 4 else "it takes only images there"


def _dft_axis(_: Builder, node: ir.Node) -> str | None:
    given, dims = operand(node, 2), dims_of(node.inputs[0])
    axis = [-2] if given is None else known_ints(given)
    if not axis or not dims:
        return "its axis is known only at run time"
    set_attribute(node, "axis", axis[0] % len(dims))
    set_inputs(node, node.inputs[:2])
    return None


def _roi_coordinates(_: Builder, node: ir.Node) -> str | None:
    mode = node.attributes.pop("coordinate_transformation_mode", None)
    return None if mode and mode.value == "output_half_pixel" else "it has no half_pixel mode there"


def _without(name: str, *settings: object) -> Downgrade:
    def check(_: Builder, node: ir.Node) -> str | None:
        setting = attribute(node, name)
        return f"its {name} cannot be {setting!r} there" if setting in settings else None

    return check


_DOWNGRADES: dict[str, list[tuple[int, Downgrade]]] = {
    "DFT": [(20, _dft_axis)],
    "GridSample": [(20, _grid_sample_mode)],
    "Pad": [(19, _without("mode", "wrap"))],
    "Reshape": [(14, _zero_as_a_size)],
    "Resize": [(19, _without("coordinate_transformation_mode", "half_pixel_symmetric"))],
    "RoiAlign": [(16, _roi_coordinates)],
    "Shape": [(15, _sliced_shape)],
    "Split": [(18, _split_sizes)],
    **{op: [(18, _without("reduction", "max", "min"))] for op in ("ScatterElements", "ScatterND")},
    **{f"Reduce{kind}": [(18, _axes_to_attribute)] for kind in REDUCTIONS},
}
