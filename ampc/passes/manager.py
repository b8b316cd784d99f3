"""Runs passes in order: provides what each needs, and checks the graph and the facts after it."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.graph.io.load import ModelSource, load_model
from ampc.graph.verify import InvalidGraph, verify
from ampc.passes.context import Context
from ampc.passes.expiry import at_stake, expire, guard_plan, outline
from ampc.passes.facts import NORMAL_FORM, PLAN, Fact, Value
from ampc.passes.registry import BUILT_IN, Pass, find_pass
from ampc.support.config import check_keys
from ampc.support.errors import AmpcError, one_line
from ampc.support.options.model import checked
from ampc.support.settings import Settings
from ampc.targets import find_target

Observer = Callable[[str, Context], None]
"""Called after each pass, with its name."""


@dataclass(frozen=True)
class Call:
    """A pass by name, with options that a TOML file could hold (Python callers may pass more)."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)


class PassError(AmpcError):
    """A pass broke, or broke the graph."""


def run_passes(context: Context, calls: Iterable[Call], observe: Observer | None = None) -> None:
    require_dtype(context.settings)
    planned = [_checked(call) for call in calls]  # a slip at the end should not cost the whole run
    context.scheduled.update((found.name, options) for found, options in planned)
    manager = _Manager(context, observe)
    with collector_paused():
        for found, options in planned:
            manager.run(found, options)


def provide(context: Context, fact: Fact[Value], observe: Observer | None = None) -> Value:
    """A fact, after running whatever passes it takes to make it hold."""
    with collector_paused():
        _Manager(context, observe).provide(fact)
    return context.get(fact)


def _checked(call: Call) -> tuple[Pass, dict[str, Any]]:
    found = find_pass(call.name)
    check_keys(call.options, found.options, f"pass {found.name!r}")
    with _blaming(found):
        return found, checked(call.options, found.options)


def require_dtype(settings: Settings) -> None:
    """Refuse a 16-bit type that the target does not have."""
    offered = find_target(settings.target).low_types
    if settings.dtype not in offered:
        raise AmpcError(
            f"the target {settings.target} has no {settings.dtype}; "
            f"use {' or '.join(offered)}, or another target"
        )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would otherwise take over half the time on a large graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class _Manager:
    context: Context
    observe: Observer | None

    def provide(self, fact: Fact[Any]) -> None:
        if self.context.holds(fact):
            return
        assert fact.provider is not None
        for name in (fact.provider, *self.context.refiners.get(fact, ())):
            self.run(find_pass(name), None)

    def run(self, found: Pass, options: Mapping[str, Any] | None) -> None:
        """Without ``options`` it is implied: it has those it last had, and repeats no member."""
        self._prepare(found)
        started = time.perf_counter()
        for member in found.members:
            if options is not None or not all(map(self.context.holds, member.provides)):
                self._prepare(member)
                self._apply(member, self._share(member, options))
                self._show(member)
        if not found.members:
            self._apply(found, self._share(found, options))
        self.context.timings.append((found.name, time.perf_counter() - started))
        self._show(found)

    def _share(self, found: Pass, options: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if options is None:
            return self.context.options.get(found.name, {})
        return {name: value for name, value in options.items() if name in found.options}

    def _prepare(self, found: Pass) -> None:
        guard_plan(self.context, found)
        if NORMAL_FORM not in found.provides:
            self.provide(NORMAL_FORM)
        for fact in (*(f for f in found.uses if f in self.context.expired), *found.needs):
            self.provide(fact)

    def _apply(self, found: Pass, options: Mapping[str, Any]) -> None:
        """Run one pass, hold it to what it declared, and drop what it made stale."""
        context = self.context
        context.progress(found.name)
        known, stale = dict(context.facts), at_stake(context, found)
        # The pass's word is checked only where a fact hangs on it, which stock pipelines avoid.
        before = outline(context.model) if stale and PLAN not in found.needs else None
        assert found.run is not None
        with _blaming(found):
            modified = found.run(context, options)
            if modified is not False:
                verify(context.model)
        fresh = [fact for fact, value in context.facts.items() if known.get(fact) is not value]
        if not isinstance(modified, bool):
            raise PassError(f"pass {found.name!r} did not say whether it modified the graph")
        if modified and found.analysis:
            raise PassError(f"pass {found.name!r} is an analysis, but modified the graph")
        if not modified and before is not None and before != outline(context.model):
            raise PassError(f"pass {found.name!r} modified the graph, and said that it had not")
        for fact in fresh:
            if fact not in found.provides:
                raise PassError(f"pass {found.name!r} left the {fact.name} without declaring it")
        for fact in found.provides:
            earlier = [name for name in context.refiners.get(fact, ()) if name != found.name]
            context.refiners[fact] = [*earlier, found.name] if fact in found.needs else []
        context.options[found.name] = options
        expire(context, found, stale if modified else (), fresh)

    def _show(self, found: Pass) -> None:
        if self.observe is not None:
            self.observe(found.name, self.context)


@contextlib.contextmanager
def _blaming(found: Pass) -> Iterator[None]:
    """Name the pass in whatever goes wrong."""
    try:
        yield
    except InvalidGraph as error:
        if NORMAL_FORM in found.provides:
            raise InvalidGraph(f"the model is not valid: {error}") from None
        raise PassError(f"pass {found.name!r} left the graph invalid: {error}") from error
    except Exception as error:
        if isinstance(error, AmpcError) and found.name in BUILT_IN:
            error.add_note(f"in pass {found.name!r}")
            raise
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise PassError(f"pass {found.name!r} failed: {cause}") from error


def load_normalized(source: ModelSource) -> ir.Model:
    context = Context(load_model(source), Settings())
    run_passes(context, [Call("normalize")])
    return context.model
