"""The table of gradient rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx_ir as ir

from ampc.graph import marks, ops, query
from ampc.graph.builder import Builder, Tensor
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.rewrite.match import Match
from ampc.rewrite.rule import GRADIENT, REWRITES, Rewrite, decomposition
from ampc.support.errors import AmpcError

Gradients = Tensor | Sequence[Tensor | None] | None
Body = TypeVar("Body", bound=Callable[..., Gradients])


@dataclass(frozen=True)
class Forward:
    """A node of the forward pass. Arithmetic on its tensors adds nodes through ``b``."""

    node: ir.Node
    b: Builder
    active: Collection[ir.Value] = ()
    """The values that depend on a trained parameter."""
    warn: Callable[[str], None] = lambda _: None
    gradients: Mapping[ir.Value, Tensor] = field(default_factory=dict)
    """Those found so far, which are whole for the results of later nodes."""
    seeded: Collection[ir.Value] = ()
    """The values that the backward pass starts from."""

    @property
    def inputs(self) -> list[Tensor]:
        """The operands that are present."""
        return [self.b.wrap(value) for value in query.operands(self.node)]

    @property
    def x(self) -> Tensor:
        """The first operand."""
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        """The first result."""
        return self.b.wrap(self.node.outputs[0])

    def optional(self, index: int) -> Tensor | None:
        """An operand that may be omitted."""
        value = query.operand(self.node, index)
        return None if value is None else self.b.wrap(value)

    def attribute(self, name: str, default: Any = None) -> Any:
        return query.attribute(self.node, name, default)

    def needs(self, index: int) -> bool:
        """Whether an operand's gradient is wanted. One that is not may be given as None."""
        return query.operand(self.node, index) in self.active

    def axes(self, index: int) -> list[int] | None:
        """An operand that lists axes of ``x``, counted from the front. None if it is omitted."""
        value = query.operand(self.node, index)
        if value is None or dims_of(value) == (0,):
            return None
        found = known_ints(value)
        if found is None:
            raise AmpcError("its axes are known only at run time")
        return [axis % self.x.rank for axis in found]

    def in_fp32(self, reason: str) -> Forward:
        """The same node, with a builder whose nodes are never lowered to 16 bits."""
        return replace(self, b=self.b.noting({marks.KEEP_FP32: reason}))


@dataclass(frozen=True)
class Rule:
    body: Callable[..., Gradients]
    broadcasts: bool = False
    fixed: tuple[int, ...] = ()
    """Operands that it gives no gradient for. A node that needs one of those is written out."""


@dataclass(frozen=True)
class Joint:
    """Nodes, in running order, that one rule differentiates together."""

    nodes: Sequence[ir.Node]
    operand: ir.Value
    results: Sequence[ir.Value]
    rule: Callable[..., Tensor]
    """Given a builder and each result's gradient, or None, it returns the operand's."""


RULES: dict[str, Rule] = {}

_SELECTED = (
    "mean", "mish", "fused-matmul", "runtime-gelu", "quick-gelu",
    "packed-attention", "multi-head-attention", "grouped-attention", "runtime-rotary",
    "embed-layer-norm",
)  # fmt: skip

EXPANSIONS: dict[str, Rewrite] = {
    op: REWRITES[name] for name in _SELECTED for op in REWRITES[name].roots
}
"""By op, the decomposition to try first. Where it refuses, the node is left to its rule."""

NO_GRADIENT = set(ops.NO_GRADIENT)
"""The ops of that trait, less those for which a user has given a rule."""


def gradient_rule(
    *op_types: str, domain: str = "", broadcasts: bool = False
) -> Callable[[Body], Body]:
    """Register ``rule(op: Forward, dy)`` for ops, in place of any rule that they have.

    The rule gets one gradient for each result, up to the last that has one, and None for the
    others. It returns the gradient of the first operand, or one for each; None stands for zero.
    With ``broadcasts`` these have the result's shape, and are summed down to each operand's.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise AmpcError('gradient_rule needs the name of an op, as in @gradient_rule("Relu")')

    def register(body: Body) -> Body:
        for name in _names(op_types, domain):
            RULES[name] = Rule(body, broadcasts)
            EXPANSIONS.pop(name, None)
            NO_GRADIENT.discard(name)
        return body

    return register


def has_built_in_rule(node: ir.Node) -> bool:
    """If not, no rule may take a short cut past the node."""
    rule = RULES.get(query.op_name(node))
    return rule is not None and str(rule.body.__module__).startswith(f"{__package__}.")


def expansion(*op_types: str, domain: str = "") -> Callable[[Body], Body]:
    """Register a decomposition into ops that have rules. It follows any rule of these ops."""

    def register(body: Body) -> Body:
        names, name = _names(op_types, domain), body.__name__.replace("_", "-")
        found = decomposition(name, *names, stage=GRADIENT)(lambda m: body(forward_of(m)))
        EXPANSIONS.update(dict.fromkeys(names, found))
        return body

    return register


def forward_of(m: Match) -> Forward:
    return Forward(m.root, m.b, warn=m.scope.warn)


def _names(op_types: Sequence[str], domain: str) -> list[str]:
    return [op if domain in ("", "ai.onnx") else f"{domain}.{op}" for op in op_types]


def as_list(given: Gradients) -> list[Tensor | None]:
    found: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for item in found:
        if item is not None and not isinstance(item, Tensor):
            raise AmpcError(f"its rule gave {item!r}, which is not a tensor of the builder's")
    return found
