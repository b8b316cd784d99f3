"""Recovering parameters from a model by PyTorch's default exporter.

Its optimizer folds, merges and drops stored tensors, but each node still tells which of the
module's tensors it read. So each use of a tensor is traced, and one with several origins is split.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.edit import fresh_name, set_inputs
from ampc.graph.query import attribute, name_of, nodes, op_name, values
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT
from ampc.support.errors import listing
from ampc.training.importers import fx_record
from ampc.training.importers.fx_record import Call, op_of
from ampc.training.importers.merged_modules import Modules, restore_modules, restore_splits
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

_Positions = dict[tuple[str, int], int | None]


def _operands(op: str, *positions: int | None) -> _Positions:
    """The argument that each operand after the first comes from."""
    return {(op, index): position for index, position in enumerate(positions, 1)}


def _affine(scale: int, bias: int | None) -> _Positions:
    return {("Mul", 1): scale, ("Add", 1): bias}


_BIASED = ("Conv", "ConvTranspose", "Gemm")
_ARGUMENTS: dict[str, _Positions] = {
    "linear": _operands("Gemm", 1, 2) | _operands("MatMul", 1) | _operands("Add", 2),
    "addmm": _operands("Gemm", 2, 0),
    "conv": _operands("Conv", 1, 2) | _operands("ConvTranspose", 1, 2),
    "layer_norm": _operands("LayerNormalization", 2, 3),
    "rms_norm": _operands("RMSNormalization", 2) | _affine(2, None),
    "group_norm": _operands("InstanceNormalization", None, None)
    | _operands("GroupNormalization", 2, 3)
    | _affine(2, 3),
    "instance_norm": _operands("InstanceNormalization", 1, 2),
    "batch_norm": _operands("BatchNormalization", 1, 2, 3, 4) | {(op, 2): 2 for op in _BIASED},
}
"""For the ops that take several weights, by a word in their name. None marks a filler."""
_TRANSPOSES = {"t", "transpose", "permute", "numpy_t"}
_COPIES = {"clone", "alias", "detach", "contiguous", "to", "_to_copy", "type_as"}
_VIEWS = {"view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze"}
_MOVES = _TRANSPOSES | _COPIES | _VIEWS
_LOOKUPS = {"embedding", "index", "index_select"}
_SUFFIXES = {Form.SAME: "", Form.TRANSPOSED: "/transposed"}
_CONSTANT = Origin(Kind.CONSTANT)
_ADVICE = "export with optimize=False"


def recover(recovery: Recovery) -> bool:
    """Returns whether the model has this exporter's record."""
    if not (signature := fx_record.signature(recovery.model.graph)):
        return False
    restore_modules(recovery, signature)
    restore_splits(recovery, signature)
    record = _Record(recovery.model, signature)
    traced = {
        value: {(node, index): record.trace(value, node, index) for node, index in value.uses()}
        for value in float_initializers(recovery.model)
    }
    for value, uses in traced.items():
        _split(recovery, record, value, uses)
    _restore_biases(recovery, record)
    _unfold(recovery)
    _tie(recovery)
    _add_tied_paths(recovery, record)
    _report_losses(recovery, record)
    return True


def _positions(call: Call) -> _Positions:
    word = re.search(r"^(?:linear|addmm)$|^conv(?!ert)|[a-z]+_norm", call.op)
    return _ARGUMENTS.get(word.group(), {}) if word else {}


def _holds_batch_norm(node: ir.Node, call: Call | None) -> bool:
    return call is not None and "batch_norm" in call.op and op_name(node) in _BIASED


class _Record:
    def __init__(self, model: ir.Model, signature: dict[str, Origin]) -> None:
        self.signature = signature
        self.by_path = {origin.paths[0]: origin for origin in signature.values()}
        self.parameters = [p for p, origin in self.by_path.items() if origin.kind is Kind.PARAMETER]
        self.calls = {n: call for n in nodes(model.graph) if (call := fx_record.call_of(n))}
        self.members: dict[Call, list[ir.Node]] = defaultdict(list)
        for node, call in self.calls.items():
            self.members[call].append(node)
        self.computed = {call.name for call in self.members}
        self.computed |= {name_of(v) for v in values(model.graph) if v.const_value is None}
        read = (name for call in self.members for name in call.tensors if name in signature)
        self.read = {signature[name].paths[0] for name in read}
        stored = model.graph.initializers.values()
        self.folded = {name for value in stored for name in fx_record.folded_from(value)}
        self._intermediates: dict[tuple[str, ir.Value], list[str]] = defaultdict(list)

    def own(self, value: ir.Value) -> Origin | None:
        """What a tensor says of itself. Of several that were merged, that is only the first."""
        if value.name in self.by_path:
            return self.by_path[name_of(value)]
        if not (sources := fx_record.folded_from(value)):
            return None
        paths = [n for n in sources if self.by_path.get(n, _CONSTANT).kind is Kind.PARAMETER]
        if not paths:
            return _CONSTANT
        steps = [op_of(name) for name in (name_of(value), *sources) if name not in paths]
        steps = [step for step in steps if step != "val" and step not in _COPIES]
        turns = len(steps) + any(self._is_transposed(*use) for use in value.uses())
        if any(op_name(node) in ops.RECURRENT for node in value.consumers()):
            form = Form.PACKED
        elif not _MOVES.issuperset(steps):
            form = Form.COMPUTED
        elif len(paths) == 1 and is_vector(shape_of(value)):
            form = Form.SAME
        elif len(shape_of(value)) == 2 and turns and _TRANSPOSES.issuperset(steps):
            form = Form.TRANSPOSED if turns % 2 else Form.SAME
        else:
            form = Form.PACKED
        return Origin(Kind.PARAMETER, tuple(paths), form)

    def trace(self, value: ir.Value, node: ir.Node, index: int) -> Origin | None:
        """What ``node`` read in PyTorch, where it now reads ``value``."""
        own, call = self.own(value), self.calls.get(node)
        if call is None:
            return own
        if _holds_batch_norm(node, call) and index == 1:
            return own and dataclasses.replace(own, form=Form.COMPUTED)
        positions = _positions(call)
        if (op_name(node), index) in positions:
            name = call.argument(positions[op_name(node), index])
        elif own and self._is_read_once(own, value, call):
            return own
        else:
            name = self._argument(value, node, index, call)
        if name is None:
            is_weight = own is not None and math.prod(shape_of(value)) > 1
            return own if is_weight and (op_name(node), index) not in positions else _CONSTANT
        if name not in self.signature:
            return self._through(name, value, node)
        if _holds_batch_norm(node, call):
            return dataclasses.replace(self.signature[name], form=Form.COMPUTED)
        form = Form.TRANSPOSED if self._is_transposed(node, index) else Form.SAME
        return dataclasses.replace(self.signature[name], form=form)

    def _is_transposed(self, node: ir.Node, index: int) -> bool:
        call = self.calls.get(node)
        is_product = op_name(node) in ("MatMul", "Gemm") and not attribute(node, "transB", 0)
        return call is not None and call.op == "linear" and index == 1 and is_product

    def _is_read_once(self, own: Origin, value: ir.Value, call: Call) -> bool:
        """Whether the call reads what ``value`` says it is, and nothing merged with that."""
        paths = {self.signature[name].paths[0] for name in call.tensors if name in self.signature}
        count = sum(self.calls.get(node) == call for node, _ in value.uses())
        return count == 1 and not paths.isdisjoint(own.paths)

    def _argument(self, value: ir.Value, node: ir.Node, index: int, call: Call) -> str | None:
        members = self.members[call]
        if len(members) == 1 and len(node.inputs) == len(call.tensors):
            return call.tensors[index]
        if value.name in call.tensors:
            return value.name
        known = [name for name in call.tensors if name in self.signature]
        stored = {v for member in members for v in member.inputs if v and v.is_initializer()}
        stored = {v for v in stored if v.dtype == value.dtype}
        if len(known) == 1 and ({v for v in stored if shape_of(v)} or stored) == {value}:
            return known[0]
        first = call.argument(0)
        return first if index == 0 and first not in self.computed else None

    def _through(self, name: str, value: ir.Value, node: ir.Node) -> Origin:
        """The origin of an intermediate result that is now stored, perhaps merged with others."""
        own = self.own(value) or _CONSTANT
        steps = (name_of(value), *fx_record.folded_from(value))
        if own.kind is not Kind.PARAMETER:
            return own
        # Nothing records what a merged result was computed from. Its module's parameters that are
        # read nowhere else are the candidates, in the order in which they were declared.
        module = fx_record.modules_of(node)[-1]
        if name not in (seen := self._intermediates[module, value]):
            seen.append(name)
        if name in steps:
            return own
        is_alike = op_of(name) in {*map(op_of, steps), *_COPIES}
        is_whole = is_alike or op_of(name) in (*_MOVES, "slice", "expand")
        if near := self._unread_near(module, own.paths[0], len(seen)):
            path = near[seen.index(name) % len(near)]
            return Origin(Kind.PARAMETER, (path,), own.form if is_whole else Form.COMPUTED)
        return own if is_whole else _CONSTANT

    def _unread_near(self, module: str, like: str, wanted: int) -> list[str]:
        unread = [
            path
            for path in self.parameters
            if path not in self.read and (path == like or path not in self.folded)
        ]
        if inside := [path for path in unread if module_of(path) == module]:
            alike = [path for path in inside if op_of(leaf_of(path)) == op_of(leaf_of(like))]
            return alike if len(alike) >= wanted else inside

        def nearness(path: str) -> int:
            pairs = zip(path.split("."), module.split("."), strict=False)
            return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

        layers = [path for path in unread if re.sub(r"\d+", "", path) == re.sub(r"\d+", "", like)]
        best = max(layers, key=nearness, default=like)
        return [best] if nearness(best) > nearness(like) else []


def _split(
    recovery: Recovery,
    record: _Record,
    value: ir.Value,
    uses: dict[tuple[ir.Node, int], Origin | None],
) -> None:
    """Give each origin a tensor. The name stays with the one that it came from."""
    own, name = record.own(value), name_of(value)
    origins = list(dict.fromkeys(uses.values()))
    named = [origin for origin in origins if origin and own and origin.paths == own.paths]
    if not origins or (not named and name in record.by_path):
        keeper = own
    else:
        keeper = named[0] if named else _CONSTANT if _CONSTANT in origins else origins[0]
    if keeper is not None:
        recovery.origins[name] = keeper
    for origin in origins:
        if origin is None or (
            keeper and (origin.kind, origin.paths) == (keeper.kind, keeper.paths)
        ):
            continue
        hint = f"{name}/constant"
        if origin.paths:
            hint = origin.paths[0] + _SUFFIXES.get(origin.form, "/folded")
        copy = recovery.split(value, fresh_name(recovery.model, hint))
        recovery.origins[name_of(copy)] = origin
        for (node, index), found in uses.items():
            if found == origin:
                node.replace_input_with(index, copy)


def _restore_biases(recovery: Recovery, record: _Record) -> None:
    """The optimizer drops a bias that is all zeros, as a new layer's often is."""
    stored = recovery.model.graph.initializers
    held = {o.paths: stored[name] for name, o in recovery.origins.items() if o.form is Form.SAME}
    for node, call in record.calls.items():
        op = op_name(node)
        if op not in _BIASED or len(node.inputs) != 2 or not fx_record.lost_zero_bias(node):
            continue
        origin = record.signature.get(call.argument(_positions(call).get((op, 2))) or "")
        dims = node.inputs[1] and static_dims(node.inputs[1])
        if origin is None or not dims:
            continue
        if op == "ConvTranspose":
            channels = dims[1] * attribute(node, "group", 1)
        else:
            channels = dims[0] if op == "Conv" or attribute(node, "transB", 0) else dims[1]
        if _holds_batch_norm(node, call):
            origin = dataclasses.replace(origin, form=Form.COMPUTED)
        if origin.paths not in held:
            zeros = np.zeros(channels, np.float32)
            held[origin.paths] = recovery.add(origin.paths[0], zeros, origin)
        set_inputs(node, [*node.inputs, held[origin.paths]])


def _unfold(recovery: Recovery) -> None:
    """A parameter that was repeated over a fixed batch would learn one value for each sample."""
    stored = recovery.model.graph.initializers
    for name, origin in list(recovery.origins.items()):
        value, op = stored[name], op_of(recovery.split_from.get(name, name))
        if origin.form is not Form.COMPUTED or len(origin.paths) != 1 or len(shape_of(value)) < 2:
            continue
        array, b = content(value), recovery.builder(value)
        if op in _LOOKUPS and not is_uniform(array):
            flat = array.reshape(-1, array.shape[-1])
            _, firsts, places = np.unique(flat, axis=0, return_index=True, return_inverse=True)
            if len(firsts) < len(flat):
                rows, places = flat[np.sort(firsts)], firsts.argsort().argsort()[places]
                table = recovery.add(f"{origin.paths[0]}/rows", rows, origin)
                places = places.reshape(array.shape[:-1]).astype(np.int64)
                recovery.compute(value, b.Gather(table, places), table)
        elif op in ("expand", "repeat", "tile") and (array == array[:1]).all():
            steps = set(map(op_of, fx_record.folded_from(value))) - {op_of(origin.paths[0])}
            if steps <= _COPIES | _VIEWS | {"val"}:
                origin = recovery.origins[name] = dataclasses.replace(origin, form=Form.SAME)
            if len(array) > 1:
                one = recovery.add(origin.paths[0], array[:1], origin)
                recovery.compute(value, b.Expand(one, list(array.shape)), one)


def _tie(recovery: Recovery) -> None:
    """Make one tensor of those that hold the same parameter."""
    stored = recovery.model.graph.initializers
    holders: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, origin in recovery.origins.items():
        if origin.kind is Kind.PARAMETER and origin.form in _SUFFIXES and stored[name].uses():
            holders[origin.paths].append(name)
    for paths, names in holders.items():
        first, *others = sorted(names, key=lambda name: name not in paths)
        source = stored[first]
        for name in others:
            copy, array = stored[name], content(source)
            if recovery.origins[name].form is not recovery.origins[first].form:
                if array.ndim == 2 and np.array_equal(array.T, content(copy)):
                    recovery.tie_transposed(copy, source)
            elif np.array_equal(array.ravel(), content(copy).ravel()):
                shape = np.array(shape_of(copy), np.int64)
                recovery.compute(copy, recovery.builder(copy).Reshape(source, shape), source)


def _add_tied_paths(recovery: Recovery, record: _Record) -> None:
    """Calls read a tied parameter under one of its paths, whichever module they are in."""
    unread = set(record.parameters) - record.read - record.folded
    unread -= {path for origin in recovery.origins.values() for path in origin.paths}
    others: dict[str, list[str]] = defaultdict(list)
    for node, call in record.calls.items():
        module = fx_record.modules_of(node)[-1]
        for path in (record.signature[n].paths[0] for n in call.tensors if n in record.signature):
            near = (path_in(owner, leaf_of(path)) for owner in (module, module_of(module)))
            others[path] += [other for other in near if other in unread]
    order = {path: place for place, path in enumerate(record.parameters)}
    for name, origin in recovery.origins.items():
        if origin.kind is Kind.PARAMETER:
            paths = with_paths(origin, others[origin.paths[0]]).paths
            paths = tuple(sorted(paths, key=order.__getitem__))
            if len(paths) > 1 and origin.form in _SUFFIXES:
                paths = (*_holder_before(paths[0], record.parameters, unread), *paths)
            recovery.origins[name] = dataclasses.replace(origin, paths=paths)


def _holder_before(tied: str, parameters: list[str], unread: set[str]) -> list[str]:
    """An encoder and a decoder share a table that their parent declares just before, and never
    calls. ``named_parameters()`` lists the table under that path alone."""
    before = parameters[: parameters.index(tied)][-1:]
    return [
        path
        for path in before
        if path in unread
        and leaf_of(path) == leaf_of(tied)
        and sum(module_of(other) == module_of(path) for other in parameters) == 1
    ]


def _report_losses(recovery: Recovery, record: _Record) -> None:
    folds = [node for node, call in record.calls.items() if _holds_batch_norm(node, call)]
    norms = dict.fromkeys(fx_record.modules_of(node)[-1] for node in folds)
    if norms:
        recovery.warnings.append(
            f"the export folded the BatchNorm layers {listing(norms, 3)} into the weights before "
            f"them, so they do not train as in PyTorch; export with {KEEP_BATCH_NORM}"
        )
    explained = {name_of(value) for node in folds for value in node.inputs[1:] if value}
    computed = dict.fromkeys(
        path
        for name, origin in recovery.origins.items()
        if origin.kind is Kind.PARAMETER and origin.form is Form.COMPUTED and name not in explained
        for path in origin.paths
    )
    if computed:
        recovery.warnings.append(
            f"the export holds only parts of, or values computed from, {listing(computed, 3)}, "
            f"and those stand in for the parameters; to train the parameters, {_ADVICE}"
        )
    held = {path for origin in recovery.origins.values() for path in origin.paths}
    held |= {name for name, v in recovery.model.graph.initializers.items() if v.uses()}
    held |= set(map(name_of, recovery.model.graph.inputs))
    ran = {module for node in record.calls for module in fx_record.modules_of(node)}
    absent = [p for p in record.parameters if p not in held and module_of(p) not in norms]
    # A module that never ran has no part in the loss in PyTorch either, unless it was merged away.
    modules = Modules(record.signature, ran)
    twins = tuple(f"{twin}." for module in ran for twin in modules.idle_twins(module))
    missing = [p for p in absent if p in record.read or module_of(p) in ran or p.startswith(twins)]
    if any(op_name(node) == "Constant" for node in record.calls):
        missing = []  # the optimizer leaves none of those, so it did not run, and dropped nothing
    packed = (v for v in recovery.model.graph.initializers.values() if v.dtype != FLOAT)
    quantized = {path for value in packed for path in fx_record.replaced_by(recovery.model, value)}
    missing = [path for path in missing if path not in quantized]
    if missing:
        recovery.warnings.append(
            f"the export lists the parameters {listing(missing, 3)}, but does not hold them; "
            f"if the model uses them, {_ADVICE}"
        )
    if unused := [path for path in absent if path not in (*missing, *quantized)]:
        recovery.notes.append(f"the export lists {listing(unused, 3)}, but does not use them")
    recovery.absent = absent
