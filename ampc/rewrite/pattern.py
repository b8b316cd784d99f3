"""Patterns, written like the formula that they match: ``x / (op.Abs(x) + 1)``."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import attribute, op_name, operands
from ampc.graph.schemas import onnx_schema
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import is_constant, scalar_constant
from ampc.support.errors import AmpcError

_NUMBER = "number"
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where"})


@dataclass(slots=True)
class Bindings:
    """What a pattern has matched so far. Each step makes a copy, so that it can be taken back."""

    opsets: dict[str, int]
    through_casts: bool
    values: dict[str | Pattern, ir.Value] = field(default_factory=dict)
    nodes: dict[ir.Node, bool] = field(default_factory=dict)
    """In running order. True for one that goes with the match, False for one that is shared."""
    sizes: dict[str, Any] = field(default_factory=dict)

    def with_value(self, key: str | Pattern, value: ir.Value) -> Bindings:
        values = {**self.values, key: value}
        return Bindings(self.opsets, self.through_casts, values, self.nodes, self.sizes)

    def with_nodes(self, nodes: Sequence[ir.Node], goes: bool = True) -> Bindings:
        merged = {**self.nodes, **dict.fromkeys(nodes, goes)}
        return Bindings(self.opsets, self.through_casts, self.values, merged, self.sizes)

    def source(self, value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
        """The value behind casts and copies that change nothing, and those, in running order."""
        passed: list[ir.Node] = []
        while self.through_casts and (node := value.producer()) and changes_nothing(node):
            passed.insert(0, node)
            value = operands(node)[0]
        return value, passed


def kind_of(value: ir.Value | None) -> str:
    """The op that computes a value, or whether it is a number: a quick way to rule patterns out."""
    if value is None:
        return ""
    if (stored := value.const_value) is not None and stored.size == 1:
        return _NUMBER
    return "" if (node := value.producer()) is None else op_name(node)


def changes_nothing(node: ir.Node) -> bool:
    if node.op_type not in ("Cast", "Identity") or node.domain:
        return False
    if marks.STOPS_GRADIENT in node.meta.data:
        return False
    kind = operands(node)[0].type
    return kind is not None and kind == node.outputs[0].type


class Pattern:
    """Matches a value. ``a | b`` tries ``a`` first, and then ``b``."""

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def roots(self) -> Collection[str] | None:
        """The ops that may compute the value. None for any."""
        return None

    def neighbors(self) -> Collection[str] | None:
        """Kinds, as ``kind_of`` names them, of which some operand of the root must be one."""
        return None

    def is_possible(self, present: Collection[str]) -> bool:
        """False if a graph with only these ops cannot hold a match."""
        return True

    def named(self, name: str) -> Pattern:
        """Lets the check and the replacement ask for the value."""
        return Named(self, name)

    def where(self, test: Callable[[ir.Value], object]) -> Pattern:
        return Tested(self, test)

    def constant(self) -> Pattern:
        return self.where(is_constant)

    def scalar(self) -> Pattern:
        """A constant of one element."""
        return Scalar(self, None)

    def shaped(self, *sizes: Any) -> Pattern:
        """Numbers, or names that stand for one size throughout; ``...`` may come first."""
        return Shaped(self, sizes)

    def __or__(self, other: Any) -> Pattern:
        return Either(self, as_pattern(other))

    def __add__(self, other: Any) -> Op:
        return OPS.Add(self, other)

    def __radd__(self, other: Any) -> Op:
        return OPS.Add(other, self)

    def __sub__(self, other: Any) -> Op:
        return OPS.Sub(self, other)

    def __rsub__(self, other: Any) -> Op:
        return OPS.Sub(other, self)

    def __mul__(self, other: Any) -> Op:
        return OPS.Mul(self, other)

    def __rmul__(self, other: Any) -> Op:
        return OPS.Mul(other, self)

    def __truediv__(self, other: Any) -> Op:
        return OPS.Div(self, other)

    def __rtruediv__(self, other: Any) -> Op:
        return OPS.Div(other, self)

    def __matmul__(self, other: Any) -> Op:
        return OPS.MatMul(self, other)

    def __neg__(self) -> Op:
        return OPS.Neg(self)


class Anything(Pattern):
    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        yield found


@dataclass(eq=False)
class Variable(Pattern):
    """Any value, but the same one each time. It is an input of the match."""

    name: str

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        known = found.values.get(self.name)
        if known is None:
            yield found.with_value(self.name, value).with_value(self, value)
        elif known is value:
            yield found
        elif (source := found.source(value)[0]) is found.source(known)[0]:
            yield found.with_value(self.name, source).with_value(self, source)


@dataclass(eq=False)
class _Wrapper(Pattern):
    inner: Pattern

    def roots(self) -> Collection[str] | None:
        return self.inner.roots()

    def neighbors(self) -> Collection[str] | None:
        return self.inner.neighbors()

    def is_possible(self, present: Collection[str]) -> bool:
        return self.inner.is_possible(present)


@dataclass(eq=False)
class Named(_Wrapper):
    name: str

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        for more in self.inner.match(value, found):
            yield more.with_value(self.name, found.source(value)[0])


@dataclass(eq=False)
class Tested(_Wrapper):
    test: Callable[[ir.Value], object]

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        if self.test(value):
            yield from self.inner.match(value, found)


@dataclass(eq=False)
class Scalar(_Wrapper):
    number: float | None

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        source = found.source(value)[0]
        held = scalar_constant(source)
        if held is None:
            return
        is_rounded = self.number is not None and self.number % 1  # as fp32 holds a fraction
        if self.number is None or math.isclose(held, self.number, rel_tol=1e-7 * bool(is_rounded)):
            yield from self.inner.match(source, found)


@dataclass(eq=False)
class Shaped(_Wrapper):
    sizes: tuple[Any, ...]

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        dims, is_open = dims_of(value), self.sizes[:1] == (...,)
        wanted = self.sizes[is_open:]
        if dims is None or len(dims) < len(wanted) or (len(dims) > len(wanted) and not is_open):
            return
        sizes = dict(found.sizes)
        for size, dim in zip(reversed(wanted), reversed(dims), strict=False):
            if isinstance(size, str) and size not in sizes:
                sizes[size] = dim
            elif dim is None or dim != sizes.get(size, size):  # an unknown size equals no other
                return
        yield from self.inner.match(value, replace(found, sizes=sizes))


@dataclass(eq=False)
class Either(Pattern):
    first: Pattern
    second: Pattern

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        yield from self.first.match(value, found)
        yield from self.second.match(value, found)

    def roots(self) -> Collection[str] | None:
        return _union(self.first.roots(), self.second.roots())

    def neighbors(self) -> Collection[str] | None:
        return _union(self.first.neighbors(), self.second.neighbors())

    def is_possible(self, present: Collection[str]) -> bool:
        return self.first.is_possible(present) or self.second.is_possible(present)


def _union(first: Collection[str] | None, second: Collection[str] | None) -> set[str] | None:
    return None if first is None or second is None else {*first, *second}


@dataclass(eq=False)
class Op(Pattern):
    """The first result of a node. Used twice in a pattern, it matches the same node."""

    names: frozenset[str]
    inputs: tuple[Pattern | None, ...]
    is_open: bool
    """Whether the node may have more operands."""
    attributes: dict[str, Any]
    is_shared: bool = False

    def shared(self) -> Op:
        """A node that others may read too. It stays, and the replacement inherits nothing of it."""
        return replace(self, is_shared=True)

    def result(self, index: int) -> Pattern:
        return Result(self, index)

    def roots(self) -> Collection[str]:
        return self.names

    def neighbors(self) -> Collection[str] | None:
        kinds = ([_NUMBER] if type(p) is Scalar else p.roots() for p in self.inputs if p)
        return next((found for found in kinds if found and "Constant" not in found), None)

    def is_possible(self, present: Collection[str]) -> bool:
        inputs = filter(None, self.inputs)
        return not self.names.isdisjoint(present) and all(p.is_possible(present) for p in inputs)

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        return self.match_result(value, 0, found)

    def match_result(self, value: ir.Value, index: int, found: Bindings) -> Iterator[Bindings]:
        node = value.producer()
        passed: list[ir.Node] = []
        if node is not None and found.through_casts and node.op_type not in self.names:
            value, passed = found.source(value)
            node = value.producer()
        if node is None or op_name(node) not in self.names or value.index() != index:
            return
        if (known := found.values.get(self)) is not None:
            if known is node.outputs[0]:
                yield found.with_nodes(passed, not self.is_shared)
        elif not self.attributes or self._has_attributes(node, found):
            for inputs in self._orders(node):
                for more in self._match_inputs(inputs, 0, found):
                    if node.op_type not in _ARITHMETIC or not self._adds_axes(inputs):
                        more = more.with_value(self, node.outputs[0])
                        yield more.with_nodes([node, *passed], not self.is_shared)

    def _orders(self, node: ir.Node) -> list[Sequence[ir.Value | None]]:
        inputs, count = node.inputs, len(self.inputs)
        if not self.is_open and any(inputs[count:]):
            return []
        if len(inputs) < count:
            inputs = (*inputs, *[None] * (count - len(inputs)))
        swaps = count and len(inputs) == 2 and node.op_type in ops.COMMUTATIVE
        return [inputs, inputs[::-1]] if swaps and inputs[0] is not inputs[1] else [inputs]

    def _adds_axes(self, inputs: Sequence[ir.Value | None]) -> bool:
        """Whether a constant of one element has more axes than the tensors that it meets."""
        if Scalar not in map(type, self.inputs):
            return False
        ranks = {True: 0, False: 0}
        for pattern, value in zip(self.inputs, inputs, strict=False):
            is_scalar = type(pattern) is Scalar
            ranks[is_scalar] = max(ranks[is_scalar], len((value and value.shape) or ()))
        return ranks[True] > ranks[False]

    def _match_inputs(
        self, inputs: Sequence[ir.Value | None], index: int, found: Bindings
    ) -> Iterator[Bindings]:
        if index == len(self.inputs):
            yield found
            return
        pattern, value = self.inputs[index], inputs[index]
        if pattern is not None and value is not None:
            for more in pattern.match(value, found):
                yield from self._match_inputs(inputs, index + 1, more)
        elif pattern is None and value is None:
            yield from self._match_inputs(inputs, index + 1, found)

    def _has_attributes(self, node: ir.Node, found: Bindings) -> bool:
        schema = onnx_schema(node.domain, node.op_type, found.opsets.get(node.domain, 1))
        for name, wanted in self.attributes.items():
            held = attribute(node, name)
            declared = schema.attributes.get(name) if held is None and schema else None
            if declared is not None and declared.default_value.name:
                held = onnx.helper.get_attribute_value(declared.default_value)
            if not _is_equal(held.decode() if isinstance(held, bytes) else held, wanted):
                return False
        return True


def _is_equal(held: Any, wanted: Any) -> bool:
    if isinstance(held, list | tuple) and isinstance(wanted, list | tuple):
        return len(held) == len(wanted) and all(map(_is_equal, held, wanted))
    if isinstance(held, float) and isinstance(wanted, int | float):
        return math.isclose(held, wanted, rel_tol=1e-7)
    return bool(held == wanted)


@dataclass(eq=False)
class Result(_Wrapper):
    inner: Op
    index: int

    def match(self, value: ir.Value, found: Bindings) -> Iterator[Bindings]:
        return self.inner.match_result(value, self.index, found)


class Ops:
    """Any op is a method. An operand is a pattern, a number or None; ``...`` allows more."""

    def __getattr__(self, op_type: str) -> Callable[..., Op]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self.one_of(op_type)

    def one_of(self, *names: str) -> Callable[..., Op]:
        """Ops by their full names, such as ``com.microsoft.Gelu``."""
        return functools.partial(self._op, frozenset(names))

    def _op(self, names: frozenset[str], /, *inputs: Any, **attributes: Any) -> Op:
        is_open = bool(inputs) and inputs[-1] is ...
        given = inputs[:-1] if is_open else inputs
        patterns = tuple(None if item is None else as_pattern(item) for item in given)
        return Op(names, patterns, is_open, attributes)


OPS = Ops()
ANYTHING = Anything()


def as_pattern(item: Any) -> Pattern:
    if isinstance(item, int | float):
        return Scalar(ANYTHING, item)
    if not isinstance(item, Pattern):
        raise AmpcError(f"{item!r} is neither a pattern nor a number")
    return item


def trace(function: Callable[..., Any]) -> tuple[Pattern, ...]:
    """The results of ``function(op, *variables)``, whose parameters name the variables."""
    names = list(inspect.signature(function).parameters)[1:]
    made = function(OPS, *map(Variable, names))
    return tuple(map(as_pattern, made if isinstance(made, tuple) else [made]))


def op_names(pattern: Pattern) -> set[str]:
    """Every op that the pattern names."""
    parts = pattern.inputs if isinstance(pattern, Op) else vars(pattern).values()
    inner = (op_names(part) for part in parts if isinstance(part, Pattern))
    return set(pattern.roots() or ()).union(*inner)
