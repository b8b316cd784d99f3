"""Bringing back a module that PyTorch's default exporter merged with an equal one.

Two new norms, or two copies of a head, compute the same from the same input, so only the first is
kept. What read the second still names it, and its parameters are listed but never read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from ampc.graph.edit import fresh_name, remove_node, value_like
from ampc.graph.query import ancestors, name_of, op_name, operands, subgraphs
from ampc.training.importers import fx_record
from ampc.training.importers.fx_record import Call, op_of
from ampc.training.importers.origins import Kind, Origin, Recovery, leaf_of, module_of, path_in


def restore_modules(recovery: Recovery, signature: Mapping[str, Origin]) -> None:
    """Copy the nodes. They read the first module's tensors, until each use has been traced."""
    graph = recovery.model.graph
    calls = {node: call for node in graph if (call := fx_record.call_of(node))}
    modules = Modules(signature, {m for node in calls for m in fx_record.modules_of(node)})
    if not modules.idle:
        return
    known = {*signature, *map(name_of, graph.inputs), *(call.name for call in calls.values())}
    restored: dict[str, ir.Value] = {}
    for reader, index, lost in list(_reads_of_lost_calls(calls, known)):
        value = reader.inputs[index]
        last = value.producer() if value else None
        assert value is not None and last is not None
        if lost not in restored:
            around = fx_record.modules_of(reader)
            kept = (module for module in fx_record.modules_of(last) if module not in around)
            pair = next(((m, twin) for m in kept for twin in modules.idle_twins(m)), None)
            if pair is None:
                continue
            restored[lost] = _copy(recovery, value, *pair, modules.renamed(*pair))
            modules.wake(pair[1])
            recovery.notes.append(
                f"the export merged {pair[1]!r} into {pair[0]!r}, which was equal; "
                "they are apart again"
            )
        reader.replace_input_with(index, restored[lost])


class Modules:
    """The modules that have parameters, and which of them left no node."""

    def __init__(self, signature: Mapping[str, Origin], ran: set[str]) -> None:
        self._members: dict[str, dict[str, str]] = defaultdict(dict)
        for name, origin in signature.items():
            module = path = origin.paths[0]
            while origin.kind is Kind.PARAMETER and (module := module_of(module)):
                self._members[module][path.removeprefix(module)] = name
        running = {module for path in ran for module in _with_parents(path)}
        self.idle = [module for module in self._members if module not in running]

    def are_twins(self, first: str, second: str) -> bool:
        """Whether they are siblings with the same parameters."""
        is_sibling = module_of(first) == module_of(second) and first in self._members
        return is_sibling and self._members[first].keys() == self._members[second].keys()

    def idle_twins(self, module: str) -> list[str]:
        return [other for other in self.idle if self.are_twins(module, other)]

    def renamed(self, module: str, twin: str) -> dict[str, str]:
        """The name under which calls read each parameter of ``twin``, by that of ``module``."""
        return {name: self._members[twin][rest] for rest, name in self._members[module].items()}

    def wake(self, module: str) -> None:
        self.idle = [other for other in self.idle if module not in _with_parents(other)]


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module_of(module)


def _reads_of_lost_calls(
    calls: Mapping[ir.Node, Call], known: set[str]
) -> Iterator[tuple[ir.Node, int, str]]:
    """Each operand whose reader knows it as another result of the op that it was first known as.
    That is the op that computes it, or a copy of that which the exporter dropped."""
    first: dict[tuple[ir.Value, str], str] = {}
    for node, call in calls.items():
        first |= {(value, op_of(call.name)): call.name for value in node.outputs}
        for index, value in enumerate(node.inputs):
            source = calls.get(producer) if value and (producer := value.producer()) else None
            if value is None or source is None or source == call:
                continue
            if len(node.inputs) == len(call.tensors):
                named = [call.tensors[index]]
            else:
                named = [] if source.name in call.tensors else list(call.tensors)
            lost = [name for name in named if name not in known]
            if len(lost) == 1 and first.setdefault((value, op_of(lost[0])), lost[0]) != lost[0]:
                yield node, index, lost[0]


def _copy(
    recovery: Recovery, result: ir.Value, module: str, twin: str, names: dict[str, str]
) -> ir.Value:
    """What ``twin`` computed, where ``module`` computed ``result``."""
    model = recovery.model

    def is_outside(value: ir.Value) -> bool:
        node = value.producer()
        return node is None or module not in fx_record.modules_of(node) or any(subgraphs(node))

    inside = ancestors([result], stop=is_outside)
    members = [node for node in model.graph if node in inside]
    calls = filter(None, map(fx_record.call_of, members))
    names = names | {call.name: fresh_name(model, call.name) for call in calls}
    copies: dict[ir.Value | None, ir.Value] = {}
    for node in members:
        inputs = [copies.get(value, value) for value in node.inputs]
        copy = _beside(model, node, inputs, fx_record.moved(node, module, twin, names))
        copies |= zip(node.outputs, copy.outputs, strict=True)
    return copies.get(result, result)


def restore_splits(recovery: Recovery, signature: Mapping[str, Origin]) -> None:
    """Give each module its own Split of a packed parameter, such as attention's ``in_proj_bias``.

    That node has no record, so the module of what reads its pieces has to tell whose it is.
    """
    model = recovery.model
    paths = {origin.paths[0] for origin in signature.values() if origin.kind is Kind.PARAMETER}
    for split in [node for node in model.graph if op_name(node) == "Split"]:
        packed = operands(split)[0]
        if packed.name not in paths or not packed.is_initializer() or fx_record.call_of(split):
            continue
        turns = [n for v in split.outputs for n in v.consumers() if op_name(n) == "Transpose"]
        pieces = [value for node in (split, *turns) for value in node.outputs]
        by_path = defaultdict(list)
        for reader, index in (use for value in pieces for use in value.uses()):
            path = path_in(fx_record.modules_of(reader)[-1], leaf_of(name_of(packed)))
            if reader not in turns and path in paths and path not in model.graph.initializers:
                by_path[path].append((reader, index))
        for path, uses in by_path.items():
            copies: dict[ir.Value | None, ir.Value] = {packed: recovery.split(packed, path)}
            for node in (split, *turns):
                copy = _beside(model, node, [copies.get(v, v) for v in node.inputs], {})
                copies |= zip(node.outputs, copy.outputs, strict=True)
            for reader, index in uses:
                reader.replace_input_with(index, copies[reader.inputs[index]])
        for node in (*turns, split):
            if by_path and not any(v.uses() or v.is_graph_output() for v in node.outputs):
                remove_node(node)


def _beside(
    model: ir.Model, node: ir.Node, inputs: Sequence[ir.Value | None], record: dict[str, str]
) -> ir.Node:
    """A copy of ``node`` on other inputs."""
    outputs = [value_like(v, fresh_name(model, v.name) if v.name else "") for v in node.outputs]
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        list(node.attributes.values()),
        outputs=outputs,
        name=fresh_name(model, name_of(node)),
        metadata_props=record,
    )
    model.graph.insert_after(node, copy)
    return copy
