"""Recovering parameters from a model by PyTorch's legacy exporter.

An initializer there is an entry of ``state_dict()`` under its own name, or was folded from some and
is named like ``onnx::MatMul_12``. A node's name holds the modules that it ran in.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import name_of, nodes, op_name
from ampc.graph.tensors import FLOAT
from ampc.support.errors import listing
from ampc.training.importers import tied_weights
from ampc.training.importers.origins import (
    KEEP_BATCH_NORM,
    Form,
    Kind,
    Origin,
    Recovery,
    content,
    float_initializers,
    is_uniform,
    is_vector,
    leaf_of,
    module_of,
    path_in,
    shape_of,
    with_paths,
)

ADVICE = "export with do_constant_folding=False"

_FOLDED = re.compile(r"onnx::\w+_\d+|\d+")
_PATH = re.compile(r"(?!\d+$)\w+(\.\w+)*")
_CONSTANT = re.compile(r"/.*Constant(_\d+)?_output_0")
_VECTORS = {"Mul": "weight", "PRelu": "weight", "Add": "bias"}
_RECURRENT = {1: ("weight_ih",), 2: ("weight_hh",), 3: ("bias_ih", "bias_hh")}


def recover(recovery: Recovery) -> bool:
    """Returns whether the model bears this exporter's marks."""
    model = recovery.model
    stored, members = float_initializers(model), nodes(model.graph)
    is_scoped = any(name_of(node).startswith("/") for node in members)
    has_folded = any(name_of(value).startswith("onnx::") for value in stored)
    if not has_folded and not (is_scoped and model.producer_name == "pytorch"):
        return False
    # A tool that ran later may have made initializers of Constant nodes, under any names.
    has_constant_nodes = any(op_name(node) == "Constant" for node in members)
    is_untouched = has_constant_nodes or all(
        value.dtype == FLOAT for value in model.graph.initializers.values()
    )
    for value in stored:
        _separate_named(recovery, value)
    stored = float_initializers(model)
    named = [v for v in stored if _is_named(v) and (is_untouched or shape_of(v))]
    recovery.origins |= {name_of(value): Origin(Kind.STATE, (name_of(value),)) for value in named}
    if named or has_folded:
        for value in (*stored, *(node.outputs[0] for node in members if node.outputs)):
            if _CONSTANT.fullmatch(name_of(value)):
                recovery.origins[name_of(value)] = Origin(Kind.CONSTANT)
    folded = [value for value in stored if _FOLDED.fullmatch(name_of(value))]
    layers = _Layers(named, folded)
    has_clones = any(not is_uniform(content(v)) for v in named if v.name in recovery.split_from)
    guessed = [path for value in folded for path in _split(recovery, layers, value, has_clones)]
    folded = [v for v in float_initializers(model) if _FOLDED.fullmatch(name_of(v))]
    for value, source in tied_weights.transposes(folded, named):
        recovery.tie_transposed(value, source)
    _report_losses(recovery, guessed)
    return True


def module_finder(model: ir.Model) -> Callable[[ir.Node, ir.Value], str]:
    """A function that gives the module in which a node reads a weight, or "" if it has no scope."""
    layers = _Layers([value for value in float_initializers(model) if _is_named(value)], [])
    return lambda node, stored: layers.module(node, stored) if _scope(node) else ""


def _is_named(value: ir.Value) -> bool:
    return bool(_PATH.fullmatch(name_of(value)))


def _separate_named(recovery: Recovery, value: ir.Value) -> None:
    folded = []
    for copy in tied_weights.copies_of(value):
        if _is_named(copy.outputs[0]):  # a tied parameter is listed once, so this is another
            tied_weights.separate(recovery, copy)
        elif _FOLDED.fullmatch(name_of(copy.outputs[0])):
            folded.append(copy)
    if folded and _is_named(value) and is_uniform(content(value)):
        first = tied_weights.separate(recovery, folded[0])
        for copy in folded[1:]:
            copy.replace_input_with(0, first)


def _scope(node: ir.Node) -> str:
    """``/blocks.0/blocks.0.1/fc/MatMul`` is in ``blocks.0.1.fc``: numbers repeat their parent."""
    parts: list[str] = []
    for part in name_of(node).split("/")[1:-1]:
        if parts and re.fullmatch(rf"{re.escape(parts[-1])}(\.\d+)+(_\d+)?", part):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    return ((node, index) for node, index in value.uses() if op_name(node) != "Identity")


def _with_copies(value: ir.Value) -> list[ir.Value]:
    return [value, *(node.outputs[0] for node in tied_weights.copies_of(value))]


def _bias_after(product: ir.Node) -> ir.Value | None:
    for node in product.outputs[0].consumers():
        if op_name(node) == "Add" and _scope(node) == _scope(product):
            for value in filter(None, node.inputs):
                if value.is_initializer() and _is_named(value) and name_of(value).endswith("bias"):
                    return value
    return None


class _Layers:
    """Finds the path of a folded tensor from the node that reads it."""

    def __init__(self, named: list[ir.Value], folded: list[ir.Value]) -> None:
        self._named = set(map(name_of, named))
        # A scope lacks the modules that were passed through without being called.
        self._modules: dict[str, str] = {}
        for value in named:
            for node, _ in _readers(value):
                scope, module = _scope(node), module_of(name_of(value))
                while scope and leaf_of(scope) == leaf_of(module):
                    self._modules.setdefault(scope, module)
                    scope, module = module_of(scope), module_of(module)
                    if not scope:
                        self._modules.setdefault(scope, module)
        self._weights: dict[tuple[str, str], set[ir.Value]] = defaultdict(set)
        for value in folded:
            for node, _ in (use for copy in _with_copies(value) for use in _readers(copy)):
                self._weights[_scope(node), op_name(node)].add(value)

    def module(self, node: ir.Node, stored: ir.Value) -> str:
        scope = _scope(node)
        first_call = re.sub(r"_\d+$", "", scope)
        if stored in self._weights.get((first_call, op_name(node)), ()):
            scope = first_call
        known = scope
        while known and known not in self._modules:
            known = module_of(known)
        rest = scope.removeprefix(known).lstrip(".")
        return ".".join(filter(None, (self._modules.get(known, ""), rest)))

    def origin(self, node: ir.Node, index: int, stored: ir.Value) -> Origin:
        op, module, shape = op_name(node), self.module(node, stored), shape_of(stored)
        is_alone = bool(module) and len(self._weights[_scope(node), op]) == 1
        if op == "MatMul" and index == 1 and len(shape) == 2:
            bias = _bias_after(node)
            # A bias that is named after a parent of the layer is tied to that parent's.
            if bias and not (is_alone and module_of(module) == module_of(name_of(bias)) != ""):
                return _folded(Form.TRANSPOSED, name_of(bias).removesuffix("bias") + "weight")
            if is_alone:
                return _folded(Form.TRANSPOSED, path_in(module, "weight"))
        elif op in ("Conv", "ConvTranspose") and index > 0 and module:
            return _folded(Form.COMPUTED, path_in(module, "weight" if index == 1 else "bias"))
        elif op in ops.RECURRENT and index in _RECURRENT:
            layer = name_of(node).rpartition("/")[2].partition("_")[2] or "0"
            ends = ("", "_reverse")[: shape[0]]
            leaves = (f"{leaf}_l{layer}{end}" for end in ends for leaf in _RECURRENT[index])
            return _folded(Form.PACKED, *(path_in(module, leaf) for leaf in leaves))
        elif op in _VECTORS and is_alone and is_vector(shape) and len(shape) > 1:
            path = path_in(module, _VECTORS[op])
            # A norm's vectors are unsqueezed to reach the channels. A row needed no such thing.
            if path not in self._named and (shape[-1] == 1 or len(shape) > 2):
                return _folded(Form.SAME, path)
        # The module is known, and not the parameter, so the node's name stands for that.
        is_part = op == "MatMul" or (op == "Add" and len(shape) == 1)
        leaf = name_of(node).rpartition("/")[2]
        return _folded(Form.PACKED if is_part else Form.COMPUTED, path_in(module, leaf))


def _folded(form: Form, *paths: str) -> Origin:
    return Origin(Kind.FOLDED, paths, form)


def _split(recovery: Recovery, layers: _Layers, stored: ir.Value, has_clones: bool) -> list[str]:
    """Give a tensor to each layer that shares ``stored`` only by being equal. Each use of a folded
    weight has a copy, so a tied one looks the same. Returns the paths where that was a guess."""
    holders: dict[tuple[str, ...], ir.Value] = {}
    guessed = []
    for value in _with_copies(stored):
        found = [layers.origin(node, index, stored) for node, index in _readers(value)]
        if not found:
            continue
        origin, copy = with_paths(found[0], (p for o in found for p in o.paths)), value.producer()
        if copy is None or not holders:
            holder = stored
        elif origin.paths in holders:
            holder = holders[origin.paths]
        elif is_uniform(content(stored)):
            holder = tied_weights.separate(recovery, copy)
        else:
            pair = (next(iter(holders))[0], origin.paths[0])
            is_clone = _are_cloned(recovery, *pair)
            if not (is_clone and has_clones):
                guessed.append(
                    f"{pair[1]!r} as {'apart from' if is_clone else 'tied to'} {pair[0]!r}"
                )
            holder = tied_weights.separate(recovery, copy) if is_clone else stored
        if copy is not None and copy.graph is not None:
            copy.replace_input_with(0, holder)
        holders[origin.paths] = holder
        before = recovery.origins.get(name_of(holder), origin)
        recovery.origins[name_of(holder)] = with_paths(before, origin.paths)
    return guessed


def _are_cloned(recovery: Recovery, *paths: str) -> bool:
    """A deep copy has equal biases too, and is usually the next layer of a stack."""
    stored = recovery.model.graph.initializers
    biases = [path.removesuffix("weight") + "bias" for path in paths]
    if all(name in stored for name in biases):
        if len({recovery.split_from.get(name, name) for name in biases}) > 1:
            return False
        if not is_uniform(content(stored[biases[0]])):
            return True
    if len({re.sub(r"\d+", "", path) for path in paths}) == 1:
        return True
    # Or whole networks were copied, as a teacher is from its student.
    return len({tuple(path.split(".")[-2:]) for path in paths}) == 1


def _report_losses(recovery: Recovery, guessed: list[str]) -> None:
    stored = recovery.model.graph.initializers
    convolutions = dict.fromkeys(
        module_of(origin.paths[0]) or name
        for name, origin in recovery.origins.items()
        if origin.kind is Kind.FOLDED
        for node, index in _readers(stored[name])
        if op_name(node) in ("Conv", "ConvTranspose") and index == 2
    )
    if convolutions:
        recovery.warnings.append(
            f"the export folded BatchNorm into the convolutions {listing(convolutions, 3)}, so "
            f"they do not train as in PyTorch; export with {KEEP_BATCH_NORM}"
        )
    if guessed:
        more = f", and {len(guessed) - 2} more" if len(guessed) > 2 else ""
        recovery.warnings.append(
            "the export does not tell tied weights from equal ones, so ampc guessed, and took "
            f"{', '.join(guessed[:2])}{more}; to be sure, {ADVICE}"
        )
