"""All that one pass can leave for another, and how long each thing stays true."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from ampc.passes.gradient_check import GradientCheck
    from ampc.passes.measurement import Measurement
    from ampc.passes.search_record import SearchRecord
    from ampc.precision.plan import Classification, Plan
    from ampc.precision.plan_file import PlanFile
    from ampc.precision.ranges import Ranges
    from ampc.runtime.calibration import Baseline
    from ampc.runtime.compare import OutputError
    from ampc.runtime.criterion import Criterion
    from ampc.step.step import Step
    from ampc.support.options.precision import Calibrate
    from ampc.training.draft import Draft
    from ampc.training.importing import Imported
    from ampc.training.scaling import Scaler

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Fact(Generic[Value]):
    """The key under which a ``Context`` holds a ``Value``."""

    name: str
    provider: str | None = None
    """The pass that is run for it, if another needs it or uses it after it has expired."""
    lasting: bool = False
    """It tells what was done, or describes the original model, so no change makes it untrue."""
    sources: tuple[Fact[Any], ...] = ()
    """What it is worked out from. It expires when one of these is provided anew."""


@dataclass(frozen=True)
class Trial:
    """What the search measured of the plan that it settled on."""

    errors: list[list[OutputError]]
    """Per batch."""
    runs: int
    criterion: Criterion


@dataclass(frozen=True)
class HeldOut:
    """The original model's outputs on the validation data, which may be readable only once."""

    data: Any
    baseline: Baseline


@dataclass(frozen=True)
class Lowering:
    """The plan that was carried out, and the ranges that were known then."""

    plan: Plan
    ranges: Ranges | None


NORMAL_FORM: Fact[bool] = Fact("normal form", "normalize", lasting=True)
"""Every pass needs it, and keeps it."""
ORIGINAL_SIZE: Fact[int] = Fact("original size", lasting=True)

CALIBRATION: Fact[Calibrate] = Fact("calibration inputs", lasting=True)
BASELINE: Fact[Baseline] = Fact("reference outputs", lasting=True)
RANGES: Fact[Ranges] = Fact("ranges", "measure-ranges")
CLASSIFICATION: Fact[Classification] = Fact("classification", "classify", sources=(RANGES,))
PLAN: Fact[Plan] = Fact("plan", "place", sources=(CLASSIFICATION,))
PINNED_PLAN: Fact[PlanFile] = Fact("pinned plan")
"""The plan by name, if a user gave it or a search repaired it. It is never made anew."""
PLAN_ERRORS: Fact[Trial] = Fact("plan's errors", sources=(PLAN, BASELINE))
LOWERING: Fact[Lowering] = Fact("lowering", "cast", lasting=True)
MODEL_ERRORS: Fact[Trial] = Fact("model's errors", sources=(BASELINE,))
"""The plan's errors, once the plan has become the model. They save ``measure`` a run."""
MEASUREMENT: Fact[Measurement] = Fact("measurement")
HELD_OUT: Fact[HeldOut] = Fact("validation outputs", lasting=True)
UNTUNED: Fact[Measurement] = Fact("errors before the search", lasting=True)
SEARCH: Fact[SearchRecord] = Fact("search", lasting=True)
UNDONE: Fact[tuple[str, ...]] = Fact("undone rewrites", lasting=True)
COST: Fact[float] = Fact("estimated cost")
"""Of a run, over that of the model that was given."""

IMPORTED: Fact[Imported] = Fact("imported model", "import-training", lasting=True)
PARAMETERS: Fact[Draft] = Fact("parameters", "choose-parameters")
"""It expires because, until the loss is attached, a rewrite takes parameters for constants."""
LOSS: Fact[Draft] = Fact("loss", "loss", lasting=True)
GRADIENTS: Fact[Draft] = Fact("gradients", "backward", lasting=True)
"""The last three are one draft, at the stages that it goes through."""
SCALER: Fact[Scaler] = Fact("loss scale", "scale-loss", lasting=True)
GRADIENT_CHECK: Fact[GradientCheck] = Fact("gradient's error", lasting=True, sources=(PLAN,))
"""Of the plan, and so of the step that is made from it."""
UPDATE: Fact[Step] = Fact("update", "update", lasting=True)
STEP: Fact[Step] = Fact("finished step", "finish-step")
