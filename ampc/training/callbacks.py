"""Users' functions on each parameter's gradient, which add nodes to the step."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import hand_over_name, prune
from ampc.graph.query import values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError, did_you_mean, one_line
from ampc.support.scripts import run_script, split_reference
from ampc.training.draft import Draft

Callback = Callable[[str, Tensor], Tensor | None]
"""Given a parameter's name and its unscaled fp32 gradient, returns another gradient or None."""

_NOTES = {marks.ROLE: marks.Role.BACKWARD, marks.KEEP_FP32: "a callback works on true gradients"}


def load_callback(given: Any) -> Callback:
    """A function, or the one that ``FILE.py:NAME`` names."""
    found: Callback = given
    if not callable(given):
        file, name = split_reference(os.fspath(given))
        defined = run_script(file, "callback")
        if not callable(defined.get(name)):
            raise AmpcError(f"{file} defines no function {name!r}{did_you_mean(name, defined)}")
        found = defined[name]
    return found


def call_back(model: ir.Model, draft: Draft, callbacks: Sequence[Callback]) -> None:
    graph, named = model.graph, values_by_name(model.graph)
    for parameter, name in draft.gradients.items():
        b, old = Builder(model, prefix=f"{parameter}/callback", notes=_NOTES), named[name]
        updates = [use for use in old.uses() if marks.role(use.node) is marks.Role.UPDATE]
        scale = named[draft.scale] if draft.scale else 1
        given = gradient = b.wrap(old).cast(FLOAT) / scale
        given.value.shape = named[parameter].shape
        for callback in callbacks:
            gradient = _result(callback, parameter, b.wrap(gradient))
        if gradient.value is given.value:
            continue
        # A callback that clips must not hide an overflow from the loss scale.
        new = b.Where(b.Abs(given) < math.inf, b.wrap(gradient) * scale, given).cast(
            b.wrap(old).dtype
        )
        hand_over_name(model, old, new.value, "/before_callback")
        graph.outputs[:] = [new.value if value is old else value for value in graph.outputs]
        for reader, index in updates:
            reader.replace_input_with(index, new.value)
    graph.sort()
    prune(graph)


def _result(callback: Callback, parameter: str, gradient: Tensor) -> Tensor:
    who = f"the callback {getattr(callback, '__name__', callback)!r}"
    try:
        result = callback(parameter, gradient)
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise AmpcError(f"{who} failed on {parameter!r}: {cause}") from error
    if result is None:
        return gradient
    if not isinstance(result, Tensor) or result.value.graph is not gradient.value.graph:
        raise AmpcError(f"{who} must return None or a tensor built from the gradient's builder")
    if result.dtype != FLOAT or dims_of(result.value) != gradient.shape:
        raise AmpcError(
            f"{who} gave {result.dtype}{list(dims_of(result.value) or ())} for {parameter!r}, "
            f"whose gradient is {FLOAT}{list(gradient.shape)}"
        )
    return result
