"""Lowering an inference model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ampc.api.result import Result, execute, with_warnings
from ampc.graph.io.load import ModelSource
from ampc.passes.manager import require_dtype
from ampc.passes.pipeline import Pipeline, call_with
from ampc.precision.op_lists import OpLists
from ampc.precision.plan_file import PlanFile
from ampc.support.config import check_keys
from ampc.support.errors import AmpcError
from ampc.support.files import PathLike
from ampc.support.options.commands import CONVERT
from ampc.support.options.model import chosen
from ampc.support.options.precision import Place
from ampc.support.settings import (
    Settings,
    default_target,
    tolerance_for,
)

_RUN_THE_MODEL = ("calibrate", "meet-tolerance", "measure")


def convert(
    model: ModelSource,
    dtype: str | None = None,
    level: str | None = None,
    op_lists: OpLists | None = None,
    placement: str | None = None,
    data: Any = None,
    tolerance: float | None = None,
    *,
    probe: bool = True,
    headroom: float | None = None,
    target: str | None = None,
    low_io: Sequence[str] = (),
    keep_opset: bool = False,
    max_opset: int | None = None,
    plan: PathLike | None = None,
    device: str = "auto",
    tolerances: Mapping[str, float] | None = None,
    ignore_outputs: Sequence[str] = (),
    metric: Callable[..., float] | PathLike | None = None,
    validate: Any = None,
    max_trials: int | None = None,
    **options: Any,
) -> Result:
    """Lower a model to 16 bits, and return to fp32 what keeps its error above ``tolerance``.

    ``model`` is a path, a ``ModelProto``, an ``ir.Model`` or a ``gs.Graph``, and is not changed.
    The defaults are float16, O2 and the ``cuda`` target (``webgpu`` on that device), or what
    ``plan`` was saved with. ``data`` is a path, a dict of arrays, or any iterable of those; without
    it the model is run on synthetic inputs, unless ``probe`` is false. ``low_io`` are globs of
    inputs and outputs to make 16-bit.

    ``tolerances`` gives outputs their own, by glob: for integers, the share that may differ.
    ``metric(reference, outputs, feeds)`` returns an error, and stands for all other outputs.
    ``validate`` is data that is only checked on. ``max_trials`` bounds the search for a plan within
    the tolerance. Any other option of its passes is a keyword too.
    """
    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=op_lists, placement=placement, data=data,
        tolerance=tolerance, probe=bool(probe), headroom=headroom, low_io=low_io,
        keep_opset=bool(keep_opset), max_opset=max_opset, plan=plan, device=device,
        tolerances=tolerances, ignore_outputs=ignore_outputs, metric=metric, validate=validate,
        max_trials=max_trials, **options,
    )  # fmt: skip
    return with_warnings(execute(pipeline, model))


def conversion_pipeline(
    *,
    dtype: str | None = None,
    level: str | None = None,
    target: str | None = None,
    op_lists: OpLists | None = None,
    plugins: Sequence[PathLike] = (),
    **options: Any,
) -> Pipeline:
    """The passes that ``convert`` runs. Each is given those of ``options`` that it has."""
    check_keys(options, CONVERT, "convert")
    given: dict[str, Any] = chosen(options, CONVERT) | checked_lists(op_lists).as_options()
    saved = Settings(target=default_target(given.get("device", "auto")))
    planning = ["classify", "place", "meet-tolerance"]
    if "plan" in given:
        if options.get("placement") or call_with("classify", given).options:
            raise AmpcError("a plan fixes every node's precision: edit it, or leave it out")
        plan_file, planning = PlanFile.read(given["plan"]), ["apply-plan"]
        saved = plan_file.settings
        given = plan_file.options | given
        if left_out := plan_file.without_rewrites:
            given["without_rewrites"] = (*given.get("without_rewrites", ()), *left_out)
    settings = Settings(dtype or saved.dtype, level or saved.level, target or saved.target)
    require_dtype(settings)
    require_probe(given)
    # A printed pipeline shows these two, since they are what people most often edit.
    given.setdefault("placement", Place.placement)
    given["tolerance"] = tolerance_for(settings.dtype, given.get("tolerance"))
    rewriting = [] if settings.level == "O0" else ["rescale", "fuse", "select-masks", "legalize"]
    names = ["normalize", "calibrate", *rewriting, *planning, "cast", "clean", "measure"]
    if not given.keys() & {"data", "validate"} and (
        "plan" in given or not given.get("probe", True)
    ):
        idle = _RUN_THE_MODEL if "plan" in given else (*_RUN_THE_MODEL, "rescale")
        names = [name for name in names if name not in idle]
    return Pipeline(settings, [call_with(name, given) for name in names], plugins)


def checked_lists(op_lists: OpLists | None) -> OpLists:
    if not isinstance(op_lists, OpLists | None):
        raise AmpcError(f"op_lists must be an ampc.OpLists, not {type(op_lists).__name__}")
    return op_lists or OpLists()


def require_probe(given: Mapping[str, Any]) -> None:
    for key in () if given.get("probe", True) else sorted(given.keys() & {"data", "validate"}):
        raise AmpcError(f"--no-probe never runs the model, so it cannot be combined with --{key}")
