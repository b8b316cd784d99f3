"""Giving a model the parameters that it had before it was exported."""

from __future__ import annotations

from ampc.graph.query import name_of, nodes
from ampc.step import forward
from ampc.step.former import Former, described
from ampc.training.importers import tied_weights, torch_export, torch_script
from ampc.training.importers.origins import Recovery
from ampc.training.importers.padding_rows import mark_padding_rows


def recover_parameters(recovery: Recovery, has_state: bool) -> Former:
    """Read what the exporter recorded or, failing that, separate what is plainly merged."""
    model = recovery.model
    # Format 1 checkpoints identify a model as it is after just these two edits.
    copies = [] if has_state else tied_weights.fresh_copies(model)
    tied = [name_of(copy) for copy, _ in tied_weights.output_layers(model)]
    removed = set(copies)
    ops = [("Transpose", "")] * len(tied)
    ops += [described(node) for node in nodes(model.graph) if node not in removed]
    before = forward.large_weights(model, tied)
    names = {*model.graph.initializers, *(name_of(node.outputs[0]) for node in copies)} - {*tied}

    if not torch_export.recover(recovery) and not torch_script.recover(recovery):
        for node in copies:
            tied_weights.separate(recovery, node)
    mark_padding_rows(recovery)
    stored = model.graph.initializers
    return Former(
        ops=ops,
        added={name: recovery.split_from.get(name) for name in stored if name not in names},
        removed={name: forward.digest(t) for name, t in before.items() if name not in stored},
    )
