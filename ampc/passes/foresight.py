"""What later passes will ask of single nodes, so that no large fusion takes those nodes away."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.query import name_of, nodes, op_name, produced_by
from ampc.graph.tensors import LOW_TYPES
from ampc.passes.context import Context
from ampc.precision.choices import Choices
from ampc.precision.op_lists import OpLists
from ampc.precision.plan_file import PlanFile
from ampc.precision.sites import find_sites
from ampc.support.errors import AmpcError
from ampc.targets import find_target

_KEEPING = ("fp32", "fp32_nodes", "fp32_tensors", "only")


def spoken_for(context: Context) -> dict[ir.Node, str]:
    """The nodes that the user keeps in fp32 or that a saved plan lists, each with the reason."""
    return _kept_by_the_user(context) | _planned(context)


def _kept_by_the_user(context: Context) -> dict[ir.Node, str]:
    given, settings = context.scheduled.get("classify", {}), context.settings
    if not any(given.get(name) for name in _KEEPING):
        return {}
    site_graph = find_sites(context.model, LOW_TYPES[settings.dtype], find_target(settings.target))
    try:
        choices = Choices(site_graph, OpLists(**{name: given.get(name, ()) for name in _KEEPING}))
    except AmpcError:  # a glob may name what a rewrite is yet to make; classify will tell
        return {}
    found = ((site.node, choices.objection(site)) for site in site_graph.sites)
    return {node: f"stays fp32: {why}" for node, why in found if why}


def _planned(context: Context) -> dict[ir.Node, str]:
    """A plan that lists the heart of an attention or of a rotation was made without fusing it."""
    if (path := context.scheduled.get("apply-plan", {}).get("plan")) is None:
        return {}
    entries = PlanFile.read(path).entries
    return {
        node: "is in the plan as it is"
        for node in nodes(context.model.graph)
        if _is_heart(node) and entries.get(name_of(node.outputs[0]), ("",))[0] == op_name(node)
    }


def _is_heart(node: ir.Node) -> bool:
    if op_name(node) in ("Add", "Sub"):
        return all(produced_by(value, "Mul") for value in node.inputs)
    return op_name(node) in ("Softmax", "Attention")
