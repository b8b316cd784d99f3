"""The options of the passes that measure a model and plan its precisions."""
# ruff: noqa: RUF009 (each call gives a dataclass field)

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt

from ampc.support.config import as_names
from ampc.support.options.model import option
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


@dataclass(frozen=True)
class Measure:
    tolerance: Annotated[float, Gt(0)] | None = option(
        None, "Largest relative error: 1e-2 for fp16, 5e-2 for bf16.", must="a number above 0"
    )


@dataclass(frozen=True)
class MeetTolerance(Measure):
    """The search aims at what ``measure`` then judges."""
