"""Equalities that a model relies on and its ops do not enforce, noted on its inputs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ampc.graph.query import name_of
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.size import Size, evaluate, parse
from ampc.support.errors import AmpcError

SIZES = "ampc.sizes"
"""In an input's metadata: a JSON list with the formula for each axis."""

EQUAL_SIZES = "ampc.equal_sizes"
"""Likewise: pairs of formulas, in the same symbols, that must come to the same number."""


def record_sizes(inputs: Sequence[ir.Value], equal: Sequence[tuple[Dim, Dim]]) -> None:
    """Require that inputs have the sizes that their shapes now say, and these equalities too."""
    dynamic = [v for v in inputs if any(type(dim) is Size for dim in dims_of(v) or ())]
    for value in dynamic:
        value.metadata_props[SIZES] = json.dumps(list(map(str, dims_of(value) or ())))
    if equal:
        dynamic[0].metadata_props[EQUAL_SIZES] = json.dumps([list(map(str, p)) for p in equal])


def check_sizes(
    shapes: Mapping[str, Sequence[int]], inputs: Sequence[ir.Value], where: str
) -> None:
    """Raise unless arrays of these shapes, by input name, meet what ``record_sizes`` noted."""
    axes: list[tuple[Dim, int, str]] = []
    equal: list[Dim] = []
    for value in inputs:
        name = name_of(value)
        for axis, pair in enumerate(zip(_noted(value, SIZES), shapes.get(name, ()), strict=False)):
            axes.append((*pair, f"axis {axis} of {name!r}"))
        equal += _noted(value, EQUAL_SIZES)
    symbols, places = dict[str, int](), dict[str, str]()
    for dim, size, place in axes:
        if type(dim) is Size and dim.symbols() == {str(dim)} and str(dim) not in symbols:
            symbols[str(dim)], places[str(dim)] = size, f"{place} has size {size}"

    def causes(*dims: Dim) -> str:
        names = {name for dim in dims if type(dim) is Size for name in dim.symbols()}
        return " and ".join(text for name, text in places.items() if name in names)

    for left, right in zip(equal[::2], equal[1::2], strict=False):
        sizes = {evaluate(left, symbols), evaluate(right, symbols)}
        if len(sizes - {None}) > 1:
            raise AmpcError(
                f"in {where}, {causes(left, right)}, but the model declares them equal and the "
                "step relies on that; make them equal, or give them different names in the model"
            )
    for dim, size, place in axes:
        if (wanted := evaluate(dim, symbols)) not in (None, size):
            raise AmpcError(
                f"in {where}, {place} has size {size}, but must have {wanted}, since {causes(dim)}"
            )


def _noted(value: ir.Value, key: str) -> list[Dim]:
    if key not in value.metadata_props:
        return []
    try:
        items = json.loads(value.metadata_props[key])
        texts = [text for pair in items for text in pair] if key == EQUAL_SIZES else items
        return [parse(text) for text in texts]
    except (ValueError, TypeError, AttributeError):
        raise AmpcError(f"the note {key!r} on the input {value.name!r} is damaged") from None
