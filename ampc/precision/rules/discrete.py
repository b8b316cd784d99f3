"""Floats that are counted with or decided on, where a small error changes the answer outright."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import attribute, element_type, op_name, operand, operands, produced_by
from ampc.graph.tensors import FLOAT, FLOATS, is_constant, scalar_constant, step_at_one
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    is_outer_product,
    rule,
)
from ampc.precision.sites import Site

_SIZE_OPERANDS = {
    "Range": (0, 1, 2), "Reshape": (1,), "Expand": (1,), "ConstantOfShape": (0,), "Tile": (1,),
    "Resize": (1, 2, 3), "Upsample": (1,), "Pad": (1,), "Slice": (1, 2), "Split": (1,),
    "Loop": (0,),
}  # fmt: skip
_EXACT_OPERANDS = {
    **dict.fromkeys(("Floor", "Ceil", "Round", "TopK", "ArgMax", "ArgMin", "Hardmax"), (0,)),
    **dict.fromkeys(("Unique", "NonZero", "QuantizeLinear", "DynamicQuantizeLinear"), (0,)),
    **dict.fromkeys((*ops.COMPARISONS, "Mod", "OneHot", "NonMaxSuppression"), (0, 1)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool", "Upsample"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
}
_WIDE_INTEGERS = {ir.DataType[name] for name in ("INT64", "INT32", "UINT64", "UINT32")}
_LARGEST_ANGLE_STEP = 1 / 32
_TRIGONOMETRY = ("Sin", "Cos", "Tan")


def _present(node: ir.Node, indices: tuple[int, ...]) -> list[ir.Value]:
    return [value for index in indices if (value := operand(node, index)) is not None]


def _truncates(node: ir.Node) -> bool:
    to = attribute(node, "to")
    return op_name(node) == "Cast" and to not in FLOATS and to != ir.DataType.BOOL


@rule("shape")
def decides_a_shape(context: RuleContext) -> Findings:
    """Everything behind a rounded size: one flipped rounding changes the shape of the result."""
    pending = [
        value
        for node in context.nodes
        if node.op_type in _SIZE_OPERANDS
        for value in _present(node, _SIZE_OPERANDS.get(op_name(node), ()))
    ]
    rounded, seen = [], set()
    while pending:
        node = (value := pending.pop()).producer()
        if element_type(value) == FLOAT:
            rounded.append(value)
        elif node is not None and node not in seen and node.op_type not in ops.SHAPE_READERS:
            seen.add(node)
            is_integer_work = all(element_type(v) not in FLOATS for v in operands(node))
            pending += operands(node) if is_integer_work or _truncates(node) else ()
    return because(context.upstream(rounded, lambda _: True), "it leads to the size of a tensor")


@rule("choice")
def feeds_a_choice(context: RuleContext) -> Findings:
    """What lies between the last matrix product and a rounding, an index or a threshold."""
    kept: set[Site] = set()
    for node in (n for n in context.nodes if n.op_type in _EXACT_OPERANDS or n.op_type == "Cast"):
        if marks.ON_LOGITS in node.meta.data:  # any class near the best one serves a cross-entropy
            continue
        op = op_name(node)
        exact = _present(node, (0,) if _truncates(node) else _EXACT_OPERANDS.get(op, ()))
        is_sign_test = op in ops.COMPARISONS and any(scalar_constant(value) == 0 for value in exact)
        if not exact or is_sign_test or marks.role(node) == marks.Role.BACKWARD:
            continue
        before = context.upstream(exact, lambda site: is_light(site) and site not in kept)
        kept.update(before)
        yield from because(before, f"it feeds a discrete choice or a position in {node.name!r}")
        for site in context.site_graph.of_node.get(node, ()):
            if any(read.value() in exact for read in site.reads):
                yield site, "it makes a discrete choice or reads a position"


@rule("count")
def counts_and_positions(context: RuleContext) -> Findings:
    """Whole numbers are exact only to 2048 in fp16 and 256 in bf16, and angles need their units."""
    counts: set[ir.Value] = set()
    for site in context.site_graph.sites:
        if site.op not in ("Cast", "Range", "CumSum") and counts.isdisjoint(site.inputs):
            continue
        variable = [value for value in site.inputs if not is_constant(value)]
        is_converted = site.op == "Cast" and element_type(site.node.inputs[0]) in _WIDE_INTEGERS
        is_derived = bool(variable) and counts.issuperset(variable)
        is_count = is_converted or is_derived or site.op in ("Range", "CumSum")
        is_cheap = is_light(site) or is_outer_product(site)
        if is_count and is_cheap and not site.node.meta.get(marks.FILLS_MASK):
            counts.update(site.writes)
            yield site, "it holds counts, positions or a running sum"

    def makes_angles(site: Site) -> bool:
        computed = [value for value in site.inputs if _varies(context, value)]
        return is_light(site) or is_outer_product(site) or counts.issuperset(computed)

    def has_small_angle(wave: Site) -> bool:
        """As in a periodic activation. Not one that grows with a position, as longer inputs will.

        Nor one that comes straight from an input, which may be a time or a position as a float.
        """
        peak = context.peak(operands(wave.node)[0])
        if context.ranges is None or peak is None or peak * step > _LARGEST_ANGLE_STEP:
            return False
        before = context.upstream(wave.inputs, makes_angles)
        sources = [value for site in (wave, *before) for value in site.inputs]
        return counts.isdisjoint(sources) and not any(map(is_fed, sources))

    def is_fed(value: ir.Value) -> bool:
        is_weight = value.const_value is not None or context.site_graph.is_parameter(value)
        return value in context.site_graph.model.graph.inputs and not is_weight

    step = step_at_one(context.site_graph.dtype)
    waves = [site for site in context.forward(*_TRIGONOMETRY) if not has_small_angle(site)]
    angles = context.upstream([value for site in waves for value in site.inputs], makes_angles)
    yield from because([*waves, *angles], "it computes an angle, which needs absolute precision")


def _varies(context: RuleContext, value: ir.Value) -> bool:
    while (site := context.site_graph.writer.get(value)) and len(site.inputs) == 1:
        if site.op not in ops.MOVES and site.op != "Cast":
            break
        value = site.inputs[0]
    return not is_constant(value)


@rule("quantized")
def quantized(context: RuleContext) -> Findings:
    for site in context.site_graph.with_op("QuantizeLinear", "DequantizeLinear"):
        yield site, "quantization scales stay exact"
        for reader in context.site_graph.readers.get(site.node.outputs[0], ()):
            if all(produced_by(value, "DequantizeLinear") for value in reader.inputs[:2]):
                yield reader, "it is part of a quantized pattern, which runs in integers"
    if context.site_graph.target.fuses_quantized:
        for product in context.site_graph.with_op(*ops.LAYERS):
            factors = [_dequantized(context, value) for value in product.inputs[:2]]
            if any(factors[1:]):
                whole = [product, *(site for path in factors for site in path)]
                yield from because(whole, "a Cast would part it from its DequantizeLinear")


def _dequantized(context: RuleContext, value: ir.Value) -> list[Site]:
    """The way back to a DequantizeLinear, if nothing on it computes."""
    path = []
    while (site := context.site_graph.writer.get(value)) is not None:
        path.append(site)
        if site.op == "DequantizeLinear":
            return path
        if site.op not in ops.REARRANGES:
            break
        value = site.inputs[0]
    return []
