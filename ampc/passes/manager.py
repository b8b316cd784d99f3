"""Runs passes in order, timing each and verifying the graph after it."""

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
from ampc.passes.registry import BUILT_IN, find_pass
from ampc.support.config import check_keys
from ampc.support.errors import AmpcError, one_line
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
    planned = list(calls)
    for call in planned:  # a misspelling at the end should not cost the whole run
        check_keys(call.options, find_pass(call.name).options, f"pass {call.name!r}")
    with collector_paused():
        for call in planned:
            _run(context, call, observe)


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


def _run(context: Context, call: Call, observe: Observer | None) -> None:
    found = find_pass(call.name)
    for required in found.requires:
        if required not in context.done:
            _run(context, Call(required, context.options.get(required, {})), observe)
    context.progress(found.name)
    started = time.perf_counter()
    try:
        changed = found.run(context, **call.options) is not False and not found.analysis
        if changed:
            verify(context.model)
    except InvalidGraph as error:
        if found.name == "normalize":
            raise InvalidGraph(f"the model is not valid: {error}") from None
        raise PassError(f"pass {found.name!r} left the graph invalid: {error}") from error
    except Exception as error:
        if isinstance(error, AmpcError) and found.name in BUILT_IN:
            error.add_note(f"in pass {found.name!r}")
            raise
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise PassError(f"pass {found.name!r} failed: {cause}") from error
    if changed:
        context.done = {name for name in context.done if not find_pass(name).analysis}
    context.done.add(found.name)
    context.options[found.name] = call.options
    context.timings.append((found.name, time.perf_counter() - started))
    if observe is not None:
        observe(found.name, context)


def load_normalized(source: ModelSource) -> ir.Model:
    context = Context(load_model(source), Settings())
    run_passes(context, [Call("normalize")])
    return context.model
