"""Lowering an inference model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ampc.api.result import Result, execute, with_warnings
from ampc.graph.io.load import ModelSource
from ampc.passes.manager import Call, require_dtype
from ampc.passes.pipeline import Pipeline
from ampc.precision.op_lists import OpLists
from ampc.precision.plan_file import PlanFile
from ampc.support.config import as_names
from ampc.support.errors import AmpcError, require_number
from ampc.support.files import PathLike
from ampc.support.settings import (
    PLACEMENTS,
    Settings,
    choose,
    choose_device,
    default_target,
    tolerance_for,
)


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
    plan: PathLike | None = None,
    device: str = "auto",
) -> Result:
    """Lower a model to 16 bits, and return to fp32 what keeps its error above ``tolerance``.

    ``model`` is a path, a ``ModelProto``, an ``ir.Model`` or a ``gs.Graph``, and is not changed.
    The defaults are float16, O2 and the ``cuda`` target, or what ``plan`` was saved with; with
    ``device="webgpu"`` the default target is ``webgpu``. ``data``
    is a path, a dict of arrays, or any iterable of those; without it the model is run on synthetic
    inputs, unless ``probe`` is false. ``low_io`` are globs of inputs and outputs to make 16-bit.
    """
    pipeline = conversion_pipeline(
        dtype=dtype, level=level, target=target, op_lists=op_lists, placement=placement, data=data,
        tolerance=tolerance, probe=probe, headroom=headroom, low_io=low_io, keep_opset=keep_opset,
        plan=plan, device=device,
    )  # fmt: skip
    return with_warnings(execute(pipeline, model))


def conversion_pipeline(
    *,
    dtype: str | None = None,
    level: str | None = None,
    target: str | None = None,
    op_lists: OpLists | None = None,
    placement: str | None = None,
    data: Any = None,
    tolerance: float | None = None,
    probe: bool = True,
    headroom: float | None = None,
    low_io: Sequence[str] = (),
    keep_opset: bool = False,
    plan: PathLike | None = None,
    device: str = "auto",
    plugins: Sequence[PathLike] = (),
) -> Pipeline:
    saved = Settings(target=default_target(device))
    if plan is not None:
        plan_file = PlanFile.read(plan)
        saved, keep_opset = plan_file.settings, keep_opset or plan_file.keep_opset
    settings = Settings(dtype or saved.dtype, level or saved.level, target or saved.target)
    require_dtype(settings)
    if not isinstance(op_lists, OpLists | None):
        raise AmpcError(f"op_lists must be an ampc.OpLists, not {type(op_lists).__name__}")
    choices = (op_lists or OpLists()).as_options() | _given(low_io=list(as_names(low_io, "low_io")))
    if plan is not None and (choices or placement):
        raise AmpcError("a plan fixes every node's precision: edit it, or leave it out")
    if data is not None and not probe:
        raise AmpcError("--no-probe never runs the model, so it cannot be combined with --data")
    if headroom is not None:
        require_number("headroom", headroom, lambda factor: factor >= 1, "a factor of at least 1")
    device = choose_device(device)
    limit = {"tolerance": tolerance_for(settings.dtype, tolerance)}
    runs = data is not None or (probe and plan is None)
    opset = _given(keep_opset=keep_opset)
    calls = [Call("normalize")]
    if runs:
        options = _given(headroom=headroom, device=device != "auto" and device)
        calls.append(Call("calibrate", options if data is None else {"data": data, **options}))
    if settings.level != "O0":
        calls += [Call("fuse", opset), Call("select-masks"), Call("legalize", opset)]
    if plan is None:
        chosen = choose("placement", placement or "optimal", PLACEMENTS)
        calls += [Call("classify", choices), Call("place", {"placement": chosen})]
        calls += [Call("meet-tolerance", limit)] * runs
    else:
        calls.append(Call("apply-plan", {"plan": plan}))
    calls += [Call("cast"), Call("clean"), *[Call("measure", limit)] * runs]
    return Pipeline(settings, calls, plugins)


def _given(**options: Any) -> dict[str, Any]:
    return {name: item for name, item in options.items() if item}
