"""A place where a pattern fits: what a check and a replacement are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, describe, name_of, operands
from ampc.graph.tensors import largest, scalar_constant
from ampc.rewrite.pattern import Bindings, Pattern, Variable
from ampc.rewrite.rule import Rewrite
from ampc.support.errors import AmpcError, did_you_mean
from ampc.targets import Target

_FARTHEST_SIBLING = 4
_ROOM = 16


@dataclass
class Scope:
    """What the matches of one sweep have in common."""

    model: ir.Model
    warn: Callable[[str], None] = lambda _: None
    memo: dict[Hashable, Any] = field(default_factory=dict)
    target: Target | None = None
    """For the stage ``KERNELS``, as is ``dtype``, the type that the model is to be lowered to."""
    dtype: ir.DataType = ir.DataType.FLOAT16
    kept: Mapping[ir.Node, str] = field(default_factory=dict)
    """Nodes that must stay as they are, each with the name of the safety rule that says so."""
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude that calibration saw in each tensor, by name."""
    spoken_for: Mapping[ir.Node, str] = field(default_factory=dict)
    """More such nodes, each with the end of a sentence that says why."""
    standard_ops: bool = False
    """Whether a rewrite that has a choice of ops must take the standard's."""

    def range_objection(self, value: ir.Value) -> str | None:
        peak = self.peaks.get(name_of(value), 0.0)
        is_large = peak * _ROOM > largest(self.dtype)
        return f"{name_of(value)!r} reaches {peak:.3g}, near the type's limit" if is_large else None


class Match:
    """``m["x"]`` is the value of a variable, and ``m.x`` is that as a tensor of ``m.b``."""

    scope: Scope
    rewrite: Rewrite
    root: ir.Node
    outputs: Sequence[ir.Value]
    """The values that the replacement stands for."""
    anchor: ir.Node
    """The node ahead of which the replacement is built."""
    built: list[ir.Node]
    successor: ir.Node | None = None
    """The node that ``amended`` built."""
    replaced: dict[ir.Value, ir.Value]
    """What became of the outputs, once the replacement is in place."""

    def __init__(
        self,
        scope: Scope,
        rewrite: Rewrite,
        root: ir.Node,
        found: Bindings,
        outputs: Sequence[ir.Value],
    ) -> None:
        self.scope, self.rewrite, self.root, self._found = scope, rewrite, root, found
        self.outputs, self.anchor, self.built, self.replaced = outputs, root, [], {}

    @property
    def nodes(self) -> list[ir.Node]:
        """The nodes that are replaced. The root is last."""
        inner = [node for node, goes in self._found.nodes.items() if goes and node is not self.root]
        return [*inner, self.root]

    @property
    def sizes(self) -> dict[str, Any]:
        """What each named size stands for."""
        return self._found.sizes

    @property
    def inputs(self) -> list[ir.Value]:
        """The values that the pattern's variables stand for."""
        return [value for key, value in self._found.values.items() if type(key) is Variable]

    def get(self, name: str) -> ir.Value | None:
        """None for a name that only another alternative has."""
        return self._found.values.get(name)

    def __getitem__(self, name: str) -> ir.Value:
        if (value := self.get(name)) is None:
            known = [key for key in self._found.values if isinstance(key, str)]
            raise AmpcError(f"the match has no value {name!r}{did_you_mean(name, known)}")
        return value

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.b.wrap(self[name])

    def node(self, name: str) -> ir.Node:
        """The producer of a named value."""
        node = self[name].producer()
        if node is None:
            raise AmpcError(f"no node computes {name!r}")
        return node

    def number(self, name: str) -> float:
        number = scalar_constant(self[name])
        if number is None:
            raise AmpcError(f"{name!r} is not a constant of one element")
        return number

    def attribute(self, name: str, default: Any = None) -> Any:
        """Of the root."""
        return attribute(self.root, name, default)

    @property
    def operands(self) -> list[Tensor]:
        """Those of the root that are present."""
        return [self.b.wrap(value) for value in operands(self.root)]

    @functools.cached_property
    def b(self) -> Builder:
        """Builds nodes that have the marks of those replaced, and a user's choices for them."""
        b = Builder.replacing(self.scope.model, *self.nodes)
        b.before, b.built = self.anchor, self.built
        return b

    def amended(self, *inputs: Any, notes: dict[str, Any] | None = None) -> Tensor:
        """The root on other operands or with more marks. It stays the same node to the user."""
        result = self.b.op(self.root.op_type, *inputs, **self.root.attributes)
        self.successor = self.built[-1]
        self.successor.meta.clear()
        self.successor.meta.update({**self.root.meta, **(notes or {})})
        return result

    def range_objection(self, value: ir.Value) -> str | None:
        """Why it must stay a tensor of its own, for the safety rules to see that it is large."""
        return self.scope.range_objection(value)

    def extend(
        self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], shared: Sequence[ir.Node] = ()
    ) -> str | None:
        """For a check that finds more than a pattern can spell, and sees to outside readers itself.

        ``nodes`` are replaced too, and ``outputs`` stood for. Returns why one must stay as it is.
        """
        self._found = self._found.with_nodes(shared, goes=False).with_nodes(nodes)
        self.outputs, self.anchor = outputs, outputs[0].producer() or self.root
        return _fixture(self)

    def once(self, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """A value that this rewrite's later matches in the same graph can use too."""
        memo, key = self.scope.memo, (self.rewrite, self.root.graph, key)
        if key not in memo or memo[key].graph is None:
            memo[key] = build().value
        return self.b.wrap(memo[key])


def matches(scope: Scope, rewrite: Rewrite, root: ir.Node) -> Iterator[Match]:
    """Each way in which the pattern fits with this root, whether or not it may be replaced."""
    first, *others = rewrite.outputs
    start = Bindings(scope.model.opset_imports, rewrite.stage.fuses)
    for found in first.match(root.outputs[0], start):
        if not others:
            yield Match(scope, rewrite, root, found, root.outputs)
            continue
        for whole, outputs in _with_outputs(others, found, [root.outputs[0]]):
            yield Match(scope, rewrite, root, whole, outputs)


def _with_outputs(
    patterns: Sequence[Pattern], found: Bindings, outputs: list[ir.Value]
) -> Iterator[tuple[Bindings, list[ir.Value]]]:
    if not patterns:
        yield found, outputs
        return
    for value in _nearby(found):
        if value not in outputs and found.source(value)[0] is value:
            for more in patterns[0].match(value, found):
                yield from _with_outputs(patterns[1:], more, [*outputs, value])


def _nearby(found: Bindings) -> Iterator[ir.Value]:
    """Where another output may be: inside the match, or a little past one of its inputs."""
    seen = dict.fromkeys(value for node in found.nodes for value in node.outputs)
    yield from seen
    level = [value for value in found.values.values() if value.const_value is None]
    for _ in range(_FARTHEST_SIBLING):
        after = (v for value in level for node in value.consumers() for v in node.outputs)
        level = [value for value in dict.fromkeys(after) if value not in seen]
        seen.update(dict.fromkeys(level))
        yield from level


def objection(m: Match) -> str | None:
    """Why the match cannot be replaced: first for what holds of any rewrite, then by its check."""
    if why := _fixture(m) or (len(m._found.nodes) > 1 and _entanglement(m)):
        return why
    return m.rewrite.check(m) if m.rewrite.check else None


def _fixture(m: Match) -> str | None:
    for node in m._found.nodes or (m.root,):
        if marks.AT_INFERENCE in node.meta.data:
            return f"the {describe(node)} computes something else outside training"
        if node in m.scope.kept:
            return f"the rule {m.scope.kept[node]!r} keeps the {describe(node)} in fp32"
        if node in m.scope.spoken_for:
            return f"the {describe(node)} {m.scope.spoken_for[node]}"
        if marks.STOPS_GRADIENT in node.meta.data:
            return f"the {describe(node)} stops the gradient"
    return None


def _entanglement(m: Match) -> str | None:
    members, inputs, role = m.nodes, m.inputs, marks.role(m.root)
    inside = set(members)
    for node in members[:-1]:
        if node.graph is not m.root.graph:
            return f"the {describe(node)} is in another graph"
        if marks.role(node) != role:
            return f"the {describe(node)} is in another part of the step"
        for value in node.outputs:
            if value in inputs:
                return f"{name_of(value)!r} is both computed by the pattern and an input of it"
            if value in m.outputs:
                continue
            if value.is_graph_output():
                return f"{name_of(value)!r} is an output of the graph"
            if reader := next((n for n in value.consumers() if n not in inside), None):
                return f"{name_of(value)!r} is also read by the {describe(reader)}"
    return None
