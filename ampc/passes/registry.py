"""Passes by name, each with what it needs, provides and preserves."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ampc.passes.context import Context
from ampc.passes.facts import Fact
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.options.model import Option, options_of

BUILT_IN = (
    "normalize", "loss", "import-training", "choose-parameters", "attach-loss", "rescale", "fuse",
    "select-masks", "legalize", "backward", "simplify", "scale-loss", "call-back", "calibrate",
    "check-labels", "measure-ranges", "classify", "place", "apply-plan", "meet-tolerance",
    "check-gradients", "cast", "recompute", "update", "clean", "finish-step", "measure",
)  # fmt: skip
"""Each is defined in the module of its name, which is imported when the pass is first needed."""

Body = TypeVar("Body", bound=Callable[..., bool])
Facts = tuple[Fact[Any], ...]


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Context, Mapping[str, Any]], bool] | None
    """Takes checked options, and returns whether it modified the graph. A composite has none."""
    options: Mapping[str, Option] = field(default_factory=dict)
    needs: Facts = ()
    """Their providers are run first, unless they hold."""
    uses: Facts = ()
    """It can do without these, but those that have expired are provided again first."""
    provides: Facts = ()
    """All that it may leave."""
    preserves: Facts = ()
    """What stays true when it modifies the graph. All else that is not lasting expires."""
    analysis: bool = False
    """It never modifies the graph."""
    members: tuple[Pass, ...] = ()
    """The passes that a composite runs, each with its share of the options."""

    @property
    def requires(self) -> tuple[str, ...]:
        """The passes that provide what it needs."""
        providers = tuple(fact.provider for fact in self.needs if fact.provider)
        return providers or (() if self.name == "normalize" else ("normalize",))


_passes: dict[str, Pass] = {}


def add_pass(found: Pass) -> None:
    _passes[found.name] = found


def summary_of(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def register(
    name: str,
    options: type | None = None,
    *,
    needs: Facts = (),
    uses: Facts = (),
    provides: Facts = (),
    preserves: Facts = (),
    analysis: bool = False,
) -> Callable[[Body], Body]:
    """Declare ``body(context)``, or ``body(context, options)`` if it has an options model."""

    def add(body: Body) -> Body:
        def run(context: Context, values: Mapping[str, Any]) -> bool:
            return body(context, options(**values)) if options else body(context)

        fields = options_of(options) if options else {}
        summary = summary_of(body)
        add_pass(Pass(name, summary, run, fields, needs, uses, provides, preserves, analysis))
        return body

    return add


def register_composite(name: str, summary: str, *member_names: str) -> None:
    members = tuple(map(find_pass, member_names))
    options = {key: item for member in members for key, item in member.options.items()}
    provides = tuple(fact for member in members for fact in member.provides)
    add_pass(Pass(name, summary, None, options, provides=provides, members=members))


def pass_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_passes]))


def find_pass(name: str) -> Pass:
    spelled = name.strip().lower().replace("_", "-")
    if spelled in BUILT_IN:
        importlib.import_module(f"{__package__}.{spelled.replace('-', '_')}")
        return _passes[spelled]
    if name.strip() not in _passes:
        raise AmpcError(f"unknown pass {name!r}{did_you_mean(name, pass_names())}")
    return _passes[name.strip()]
