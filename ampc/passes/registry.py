"""Passes by name."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ampc.support.errors import AmpcError, did_you_mean

BUILT_IN = (
    "normalize", "loss", "fuse", "select-masks", "legalize", "backward", "simplify", "scale-loss",
    "calibrate", "classify", "place", "apply-plan", "meet-tolerance", "cast", "update", "clean",
    "measure",
)  # fmt: skip
"""Each is defined in the module of its name, which is imported when the pass is first needed."""

Body = TypeVar("Body", bound=Callable[..., bool | None])


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[..., bool | None]
    """Takes the ``Context``, and the pass's options as keywords. False means it changed nothing."""
    requires: tuple[str, ...] = ()
    """Passes that are run first unless their results still hold."""
    analysis: bool = False
    """Leaves the graph alone; its result holds until another pass changes the graph."""
    paths: tuple[str, ...] = ()
    """Options that name files. In a pipeline file they are relative to that file."""

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.run) or "").partition("\n")[0]

    @property
    def options(self) -> dict[str, Any]:
        """Each option's default."""
        parameters = list(inspect.signature(self.run).parameters.values())[1:]
        return {parameter.name: parameter.default for parameter in parameters}


_passes: dict[str, Pass] = {}


def register(
    name: str,
    *,
    requires: tuple[str, ...] = ("normalize",),
    analysis: bool = False,
    paths: tuple[str, ...] = (),
) -> Callable[[Body], Body]:
    def add(body: Body) -> Body:
        _passes[name] = Pass(name, body, requires, analysis, paths)
        return body

    return add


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
