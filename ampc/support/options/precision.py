"""The options of the passes that measure a model and plan its precisions."""
# ruff: noqa: RUF009 (each call gives a dataclass field)

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt

from ampc.support.config import as_names, as_table
from ampc.support.errors import AmpcError, require_number
from ampc.support.files import existing_file
from ampc.support.options.model import option
from ampc.support.scripts import split_reference
from ampc.support.settings import PLACEMENTS, choose, choose_device

PANEL = "Precision"


@dataclass(frozen=True)
class Calibrate:
    data: Any = option(
        None, "Inputs: files or folders of arrays.", files="several", metavar="FEEDS..."
    )
    probe: bool = option(True, "Without --data, run on synthetic inputs.")
    headroom: Annotated[float, Ge(1)] = option(
        4.0, "Keep fp32 what comes within this factor of overflow.", must="a factor of at least 1"
    )
    device: str = option(
        "auto",
        "Where to run: cuda or webgpu, which never fall back, or cpu, which emulates.",
        read=lambda word, _: choose_device(word),
    )


def _names(text: str, metavar: str) -> Any:
    return option((), text, read=as_names, metavar=metavar, panel=PANEL)


@dataclass(frozen=True)
class Lists:
    """What the keyword ``op_lists`` holds."""

    low: tuple[str, ...] = _names("Move ops to the low list.", "OPS")
    fp32: tuple[str, ...] = _names("Move ops to the fp32 list.", "OPS")
    gray: tuple[str, ...] = _names("Move ops to the gray list.", "OPS")
    fp32_nodes: tuple[str, ...] = _names("Keep nodes in fp32.", "GLOB")
    fp32_tensors: tuple[str, ...] = _names("Keep tensors in fp32.", "GLOB")
    only: tuple[str, ...] = _names("Lower only these nodes or scopes.", "GLOB")


@dataclass(frozen=True)
class Classify(Lists):
    low_io: tuple[str, ...] = _names("Make these inputs and outputs 16-bit.", "GLOB")
    low_cache: bool = option(False, "Make a decoder's past and present 16-bit.", panel=PANEL)


@dataclass(frozen=True)
class Place:
    placement: str = option(
        "optimal",
        "optimal, follow or promote.",
        read=lambda word, name: choose(name, word, PLACEMENTS),
        metavar="NAME",
        panel=PANEL,
    )


@dataclass(frozen=True)
class ApplyPlan:
    plan: Any = option(None, "Apply a saved plan; do not calibrate.", files="one")


def _tolerances(value: Any, name: str) -> dict[str, float]:
    found = {}
    for glob, given in as_table(value, name).items():
        if not isinstance(glob, str):
            raise AmpcError(f"{name} must map outputs' names or globs to numbers, not {glob!r}")
        with contextlib.suppress(ValueError):
            given = float(given) if isinstance(given, str) else given  # as a flag gives it
        require_number(f"{name}[{glob!r}]", given, lambda n: n >= 0, "a number of at least 0")
        found[glob] = float(given)
    return found


def _metric(value: Any, name: str) -> Any:
    if isinstance(value, str | os.PathLike):
        file, function = split_reference(os.fspath(value))
        if file and function.isidentifier():
            existing_file(file, name)
            return value
        value = os.fspath(value)
    if not callable(value):
        raise AmpcError(f"{name} must be a function or FILE.py:NAME, not {value!r}")
    return value


def _existing(data: Any, name: str) -> Any:
    """A slip in a path should not wait for the search to end."""
    for path in data if isinstance(data, list | tuple) else [data]:
        if isinstance(path, str | os.PathLike) and not Path(path).is_dir():
            existing_file(path, f"{name} data")
    return data


_judging = functools.partial(option, panel="What counts as right")


@dataclass(frozen=True)
class Tolerances:
    tolerance: Annotated[float, Gt(0)] | None = _judging(
        None, "Largest relative error: 1e-2 for fp16, 5e-2 for bf16.", must="a number above 0"
    )
    tolerances: dict[str, float] = _judging(
        {}, "These outputs' own. For integers, the share that may differ.", read=_tolerances,
        metavar="GLOB=NUMBER",
    )  # fmt: skip
    ignore_outputs: tuple[str, ...] = _judging(
        (), "Do not compare these outputs.", read=as_names, metavar="GLOB"
    )
    metric: Any = _judging(
        None, "Your own error: a function of (reference, outputs, feeds).", read=_metric,
        files="one", metavar="FILE.py:NAME",
    )  # fmt: skip


@dataclass(frozen=True)
class Measure(Tolerances):
    validate: Any = _judging(
        None,
        "Inputs to check on as well, and never tune to.",
        read=_existing,
        files="several",
        metavar="FEEDS...",
    )


@dataclass(frozen=True)
class Generate:
    generate: Annotated[int, Ge(1)] | None = _judging(
        None,
        "Both decoders must also generate the same N greedy tokens.",
        must="a whole number of at least 1",
        metavar="N",
    )


@dataclass(frozen=True)
class MeetTolerance(Tolerances):
    """The search aims at what ``measure`` then judges."""

    max_trials: Annotated[int, Ge(0)] | None = option(
        None,
        "Try at most this many plans in search of one within the tolerance.",
        must="a whole number of at least 0",
        panel=PANEL,
    )


@dataclass(frozen=True)
class CheckGradients:
    tolerance: Annotated[float, Gt(0)] | None = option(
        None,
        "Largest relative error of the gradient against O0; fp32 is kept where that needs it.",
        must="a number above 0",
        panel=PANEL,
    )
