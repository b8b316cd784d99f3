"""The shapes of results, where formulas tell more than ONNX infers. None leaves a size to ONNX."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operand, operands
from ampc.graph.shapes import sequences, windows
from ampc.graph.shapes.dims import Dim, Dims, broadcast, dims_of, product, total
from ampc.graph.shapes.size import (
    Size,
    add,
    at_least,
    broadcast_size,
    ceil_divide,
    floor_divide,
    maximum,
    minimum,
    multiply,
    subtract,
)
from ampc.graph.shapes.symbolic import LONGEST, contents
from ampc.graph.tensors import small_constant

BROADCASTING = {
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub",
    "Sum", "Where", "Xor",
}  # fmt: skip
MISJUDGED = {"Attention", "Einsum", *windows.POOLS}
"""Ops for which ONNX may infer a size that is wrong."""

_TO_THE_END = 2**31 - 1

Rule = Callable[[ir.Node, Any], Dims | list[Dims | None] | None]
"""Given a node and its first operand's shape: its first result's shape, or a list of them all."""

_RULES: dict[str, Rule] = {
    "ConcatFromSequence": sequences.joined,
    "Conv": lambda node, _: windows.windowed(node),
    "ConvInteger": lambda node, _: windows.windowed(node),
    "ConvTranspose": lambda node, _: windows.transposed(node),
    "SequenceAt": sequences.taken,
}
_NEED_NO_RANK = {"Reshape", "Flatten", "SequenceAt", "ConcatFromSequence"}


def result_dims(node: ir.Node) -> list[Dims | None]:
    """The shapes of the first few results."""
    rule = _RULES.get(op_name(node))
    source = dims_of(operand(node, 0))
    if rule is None or (source is None and node.op_type not in _NEED_NO_RANK):
        return []
    try:
        found = rule(node, source)
    except (IndexError, ValueError, ZeroDivisionError):  # such a node fails when it is run, too
        return []
    return found if isinstance(found, list) else [found]


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def listed(node: ir.Node, index: int, name: str = "", default: Dims | None = None) -> Dims | None:
    """An operand's entries, or as many unknowns. In older opsets it is the attribute ``name``."""
    value = operand(node, index)
    if value is None:
        given = attribute(node, name)
        return default if given is None else tuple(given)
    entries, dims = contents(value), dims_of(value)
    if entries is None and dims and isinstance(dims[0], int) and dims[0] <= LONGEST:
        return (None,) * dims[0]
    return entries


def _axes(entries: Dims | None, rank: int) -> list[int] | None:
    numbers = [range(rank)[axis] for axis in entries or () if isinstance(axis, int)]
    return numbers if entries is not None and len(numbers) == len(entries) else None


def _with(dims: Dims, changes: dict[int, Dim]) -> Dims:
    changed = list(dims)
    for axis, dim in changes.items():
        changed[axis] = dim
    return tuple(changed)


def _shapes(node: ir.Node) -> list[Dims]:
    """Those of all operands, or none."""
    shapes = [dims for dims in map(dims_of, operands(node)) if dims is not None]
    return shapes if len(shapes) == len(operands(node)) else []


@_rule(*BROADCASTING)
def _broadcast(node: ir.Node, _: Dims) -> Dims | None:
    return broadcast(shapes) if (shapes := _shapes(node)) else None


@_rule("Reshape")
def _reshape(node: ir.Node, source: Dims | None) -> Dims | None:
    if (wanted := listed(node, 1, "shape")) is None:
        return None
    # A formula that subtracts one size from another might come to -1.
    dims = [d if d == -1 or at_least(d, -_TO_THE_END) else None for d in wanted]
    if not attribute(node, "allowzero", 0):
        for axis, dim in enumerate(dims):
            if dim == 0:
                dims[axis] = source[axis] if source and axis < len(source) else None
    if -1 in dims:
        axis = dims.index(-1)
        rest, left = dims[:axis] + dims[axis + 1 :], list((None,) if source is None else source)
        for dim in [dim for dim in rest if dim is not None]:
            if dim in left:
                left.remove(dim)
                rest.remove(dim)
        dims[axis] = floor_divide(product(left), product(rest))
    return tuple(dims)


@_rule("Flatten")
def _flatten(node: ir.Node, source: Dims | None) -> Dims:
    axis = attribute(node, "axis", 1)
    return (None, None) if source is None else (product(source[:axis]), product(source[axis:]))


@_rule("Squeeze", "Unsqueeze")
def _rank_change(node: ir.Node, source: Dims) -> Dims | None:
    if not (axes := listed(node, 1, "axes")):
        return None
    return (None,) * (len(source) + (len(axes) if node.op_type == "Unsqueeze" else -len(axes)))


@_rule(
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
def _reduction(node: ir.Node, source: Dims) -> Dims | None:
    if attribute(node, "keepdims", 1):
        return tuple(1 if dim == 1 else None for dim in source)
    return (None,) * (len(source) - 1) if len(listed(node, 1, "axes") or ()) == 1 else None


@_rule("ConstantOfShape")
def _filled(node: ir.Node, _: Dims) -> Dims | None:
    return listed(node, 0)


@_rule("Expand")
def _expand(node: ir.Node, source: Dims) -> Dims | None:
    return None if (wanted := listed(node, 1)) is None else broadcast([source, wanted])


@_rule("Tile")
def _tile(node: ir.Node, source: Dims) -> Dims:
    repeats = listed(node, 1) or (None,) * len(source)
    return tuple(multiply(dim, count) for dim, count in zip(source, repeats, strict=True))


@_rule("Range")
def _range(node: ir.Node, _: Dims) -> Dims:
    start, limit, step = ((contents(operand(node, index)) or (None,))[0] for index in range(3))
    return (_steps(start, limit, step),)


def _steps(start: Dim, limit: Dim, step: Dim) -> Dim:
    if not isinstance(step, int):
        return None
    distance = subtract(limit, start) if step > 0 else subtract(start, limit)
    return ceil_divide(maximum(distance, 0), abs(step))


@_rule("Slice")
def _slice(node: ir.Node, source: Dims) -> Dims:
    starts, ends = listed(node, 1, "starts"), listed(node, 2, "ends")
    count = len(starts or ())
    axes = _axes(listed(node, 3, "axes", tuple(range(count))), len(source))
    steps = listed(node, 4, "steps", (1,) * count)
    if starts is None or ends is None or axes is None or steps is None:
        return (None,) * len(source)
    bounds = zip(axes, starts, ends, steps, strict=True)
    return _with(source, {axis: _sliced(source[axis], *rest) for axis, *rest in bounds})


def _sliced(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if not isinstance(step, int) or size is None:
        return None
    if step < 0:
        is_flip = start == -1 and isinstance(end, int) and end <= -_TO_THE_END
        return ceil_divide(size, -step) if is_flip else None
    first, last = _position(start, size), _position(end, size)
    if first == 0 or last == size:  # both lie within the axis, so these are in order
        return ceil_divide(subtract(last, first), step)
    return _steps(first, last, step)


def _position(index: Dim, size: int | Size) -> Dim:
    """Where a bound of a forward slice falls, from 0 to ``size``."""
    if index == size or (isinstance(index, int) and index >= _TO_THE_END):
        return size
    if index == 0 or (isinstance(index, int) and index <= -_TO_THE_END):
        return 0
    if at_least(index, 0):
        return minimum(index, size)
    return maximum(add(size, index), 0) if at_least(-1, index) else None


@_rule("Concat")
def _concat(node: ir.Node, source: Dims) -> Dims | None:
    axis, shapes = attribute(node, "axis", 1), _shapes(node)
    return _with(source, {axis: total(dims[axis] for dims in shapes) if shapes else None})


@_rule("Split")
def _split(node: ir.Node, source: Dims) -> list[Dims | None]:
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    most = ceil_divide(source[axis], count)
    last = subtract(source[axis], multiply(most, count - 1))
    even = (most,) * (count - 1) + (last if "num_outputs" in node.attributes else most,)
    lengths = listed(node, 1, "split", even) or (None,) * count
    return [_with(source, {axis: length}) for length in lengths]


@_rule("Pad")
def _pad(node: ir.Node, source: Dims) -> Dims:
    pads = listed(node, 1, "pads")
    axes = _axes(listed(node, 3, default=tuple(range(len(source)))), len(source))
    if pads is None or axes is None:
        return (None,) * len(source)
    widths = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _with(source, {axis: total((source[axis], *both)) for axis, *both in widths})


@_rule("TopK")
def _top_k(node: ir.Node, source: Dims) -> list[Dims | None]:
    (count,) = contents(operand(node, 1)) or (attribute(node, "k"),)
    return [_with(source, {attribute(node, "axis", -1): count})] * 2


@_rule("MatMul")
def _matmul(node: ir.Node, left: Dims) -> Dims | None:
    right = dims_of(operand(node, 1))
    if right is None or min(len(left), len(right)) < 2:
        return None
    return (*broadcast([left[:-2], right[:-2]]), left[-2], right[-1])


@_rule("Einsum")
def _einsum(node: ir.Node, _: Dims) -> Dims | None:
    """Operands broadcast, along named axes too."""
    given, arrow, result = attribute(node, "equation", "").replace(" ", "").partition("->")
    met: dict[str, list[Dim]] = defaultdict(list)
    batches: list[Dims] = [()]
    for term, dims in zip(given.split(","), _shapes(node), strict=True):
        head, _dots, tail = term.partition("...")
        end = len(dims) - len(tail)
        batches.append(dims[len(head) : end])
        for letter, dim in zip(head + tail, dims[: len(head)] + dims[end:], strict=True):
            met[letter].append(dim)
    if not arrow:
        result = "..." + "".join(sorted(c for c in string.ascii_letters if given.count(c) == 1))
    head, dots, tail = result.partition("...")
    named = [broadcast_size(*met[letter]) for letter in head + tail]
    return (*named[: len(head)], *(broadcast(batches) if dots else ()), *named[len(head) :])


@_rule("DepthToSpace", "SpaceToDepth")
def _blocks(node: ir.Node, source: Dims) -> Dims:
    side, (batch, depth, *plane) = attribute(node, "blocksize", 1), source
    on_depth, on_plane = (
        (floor_divide, multiply) if node.op_type == "DepthToSpace" else (multiply, floor_divide)
    )
    return batch, on_depth(depth, side * side), *(on_plane(dim, side) for dim in plane)


@_rule("Resize", "Upsample")
def _resize(node: ir.Node, source: Dims) -> Dims:
    unknown = (None,) * len(source)
    axes = _axes(tuple(attribute(node, "axes", range(len(source)))), len(source)) or []
    if sizes := listed(node, 3):
        is_exact = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        return _with(source, dict(zip(axes, sizes if is_exact else unknown, strict=is_exact)))
    stored = small_constant(operand(node, 2) or operand(node, 1))
    scales = attribute(node, "scales") if stored is None else stored.tolist()
    is_cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if not scales or is_cropped:
        return unknown
    return _with(source, {a: _scaled(source[a], s) for a, s in zip(axes, scales, strict=True)})


def _scaled(size: Dim, scale: float) -> Dim:
    """Only for scales whose product with a size float32 does not round."""
    numerator, denominator = float(scale).as_integer_ratio()
    return floor_divide(multiply(size, numerator), denominator) if denominator <= 64 else None


@_rule(*windows.POOLS)
def _pool(node: ir.Node, source: Dims) -> list[Dims | None]:
    return [(*source[:2], *windows.windowed(node)[2:])] * 2


@_rule("Attention")
def _attention(node: ir.Node, query: Dims) -> list[Dims | None]:
    keys, values = (dims_of(operand(node, i)) or (None,) * len(query) for i in (1, 2))
    heads, groups = query[1], keys[1]
    depths, result = (keys[-1], values[-1]), _with(query, {-1: values[-1]})
    if len(query) == 3:
        heads, groups = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
        depths = floor_divide(keys[-1], groups), floor_divide(values[-1], groups)
        result = _with(query, {-1: multiply(heads, depths[1])})
    past = operand(node, 4)
    length = add(0 if past is None else (dims_of(past) or (None,) * 4)[2], keys[-2])
    caches = [(query[0], groups, length, depth) for depth in depths]
    return [result, *caches, (query[0], heads, query[-2], length)]


@_rule("BlackmanWindow", "HammingWindow", "HannWindow")
def _window(node: ir.Node, _: Dims) -> Dims:
    return contents(node.inputs[0]) or (None,)


@_rule("GatherND")
def _gathered(node: ir.Node, source: Dims) -> Dims | None:
    *rows, depth = dims_of(operand(node, 1)) or (None,)
    skipped = attribute(node, "batch_dims", 0)
    return (*rows, *source[skipped + depth :]) if isinstance(depth, int) else None


@_rule("CenterCropPad", "MaxUnpool", "QLinearConv", "StringNormalizer")
def _same_rank(_: ir.Node, source: Dims) -> Dims:
    return (None,) * len(source)


def _microsoft(names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names.split()]


@_rule(
    "GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "RMSNormalization",
    "RotaryEmbedding", "SimplifiedLayerNormalization", "Gelu",
    *_microsoft("BiasAdd BiasDropout BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QuickGelu"),
    *_microsoft("RotaryEmbedding"),
)  # fmt: skip
def _like_input(_: ir.Node, source: Dims) -> Dims:
    return source


@_rule(*_microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_norm(_: ir.Node, source: Dims) -> list[Dims | None]:
    return [source, None, None, source]


@_rule(*_microsoft("EmbedLayerNormalization"))
def _embedded(node: ir.Node, source: Dims) -> list[Dims | None]:
    rows = (*source, (dims_of(operand(node, 2)) or (None,))[-1])
    return [rows, source[:1], rows]


@_rule(*_microsoft("Attention GroupQueryAttention MultiHeadAttention QAttention"))
def _fused_attention(node: ir.Node, source: Dims) -> Dims:
    values = dims_of(operand(node, 2)) or ()
    width: Dim = None
    if node.op_type in ("Attention", "QAttention"):
        packed = (dims_of(operand(node, 1)) or (None,))[-1]
        width = attribute(node, "qkv_hidden_sizes", [floor_divide(packed, 3)])[-1]
    elif len(values) == 3:
        width = values[2] if node.op_type == "MultiHeadAttention" else source[2]
    return source[0], source[1], width


@_rule(*_microsoft("MatMulNBits"))
def _quantized_product(node: ir.Node, source: Dims) -> Dims:
    return _with(source, {-1: attribute(node, "N")})


@_rule(*_microsoft("DynamicQuantizeMatMul MatMulIntegerToFloat"))
def _integer_product(node: ir.Node, source: Dims) -> Dims | None:
    weight = dims_of(operand(node, 1)) or ()
    return _with(source, {-1: weight[1]}) if len(weight) == 2 else None


@_rule(*_microsoft("GatherBlockQuantized"))
def _unpacked_rows(node: ir.Node, source: Dims) -> Dims | None:
    if (rows := dims_of(operand(node, 1))) is None:
        return None
    if operands(node)[0].dtype == ir.DataType.UINT8:  # each byte holds several numbers
        source = _with(source, {-1: multiply(source[-1], 8 // attribute(node, "bits", 4))})
    axis = attribute(node, "gather_axis", 0) % len(source)
    return (*source[:axis], *rows, *source[axis + 1 :])


@_rule(*_microsoft("FusedMatMul"))
def _fused_product(node: ir.Node, left: Dims) -> Dims | None:
    right = dims_of(operand(node, 1)) or ()
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        return (None,) * len(left)
    if min(len(left), len(right)) < 2:
        return None
    rows = left[-1 if attribute(node, "transA") else -2]
    return *broadcast([left[:-2], right[:-2]]), rows, right[-2 if attribute(node, "transB") else -1]
