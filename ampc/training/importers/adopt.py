"""Taking over the backward pass, and perhaps the update, that a model came with."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder
from ampc.graph.query import ancestors, name_of, values_by_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.support.errors import AmpcError, listing
from ampc.training.draft import Draft
from ampc.training.importers import roles


def adopt_backward(
    b: Builder, draft: Draft, found: Mapping[str, ir.Value], warn: Callable[[str], None]
) -> None:
    """Mark the model's own backward pass and update. The update is cut off from the gradients
    until they are scaled, so that no rewrite in between can join the two."""
    graph, named = b.graph, values_by_name(b.graph)
    gradients = {name: found[name] for name in draft.parameters}
    for name, gradient in gradients.items():
        roles.check_alike("gradient", gradient, named[name])
    forward = ancestors([named[draft.loss]])
    backward = ancestors(found.values()) - forward
    roles.mark(backward, marks.ROLE, marks.Role.BACKWARD)
    late = roles.descendants(graph, found.values()) - forward - backward
    updated = [name for name, output in draft.state.items() if named[output].producer() in late]
    if not updated:
        dropped = [name for name in draft.kept_outputs if named[name].producer() in late]
        if dropped:
            warn(
                f"{listing(dropped)} left out, as computed from the gradients; "
                "to keep the model's own update, name its state with --state IN=OUT"
            )
        draft.kept_outputs = tuple(name for name in draft.kept_outputs if name not in dropped)
    elif unmoved := [name for name in gradients if name not in draft.state]:
        raise AmpcError(
            f"the model has its own update, but {listing(unmoved)} has a gradient and is not "
            "state; add --state IN=OUT for it, or --freeze it"
        )
    elif frozen := [name for name in draft.frozen if name in draft.state]:
        raise AmpcError(f"cannot freeze {listing(frozen)}, which the model updates itself")
    b = b.noting({marks.ROLE: marks.Role.BACKWARD})
    for name, gradient in gradients.items():
        taken = (draft.loss, *draft.gradients.values(), *draft.state.values())
        draft.gradients[name] = own_output(b, gradient, f"{name}_grad", gradient.name in taken)
    if updated:
        update = late | (
            ancestors(named[draft.state[name]] for name in updated) - forward - backward
        )
        roles.mark(update, marks.ROLE, marks.Role.UPDATE)
        members = {inner for node in update for inner in roles.with_nested(node)}
        for name, gradient in gradients.items():
            stand_in = b.input(f"{name}/gradient", FLOAT, dims_of(named[name]))
            draft.own_update[name] = stand_in.name
            for node, index in gradient.uses():
                if node in members:
                    node.replace_input_with(index, stand_in.value)


def own_output(b: Builder, value: ir.Value, hint: str, is_shared: bool) -> str:
    """The name of ``value``, or of a copy if it is no node's result or already stands for more."""
    return (
        b.output(b.Identity(value), hint).name
        if is_shared or not value.producer()
        else name_of(value)
    )
