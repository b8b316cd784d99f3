"""Compiling a training step: ``ampc.decorate(optimizer).minimize(model, loss=...)``."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from ampc.api.result import Result, execute
from ampc.graph.io.load import ModelSource, load_model
from ampc.graph.io.save import save_model, to_proto
from ampc.passes.manager import Call, require_dtype, run_passes
from ampc.passes.pipeline import Pipeline
from ampc.passes.update import step_of
from ampc.precision.op_lists import OpLists
from ampc.step.step import Step
from ampc.support.errors import AmpcError, AmpcWarning
from ampc.support.files import PathLike
from ampc.support.settings import PLACEMENTS, Settings, choose, choose_device, default_target
from ampc.training.backward import standalone_gradients
from ampc.training.draft import Draft
from ampc.training.optim.optimizer_table import from_table, to_table
from ampc.training.optim.optimizers import Optimizer, require_flag
from ampc.training.request import DEFAULT_LOSS
from ampc.training.scaling import Scaler, choose_scaling
from ampc.training.update import keeps_masters
from ampc.training.weights import Weights

_SECOND_HALF = 2  # the passes update and clean


def decorate(
    optimizer: Optimizer,
    op_lists: OpLists | None = None,
    level: str = "O1",
    dtype: str = "float16",
    placement: str | None = None,
    master_weight: bool | None = None,
    master_grad: bool = False,
    use_dynamic_loss_scaling: bool | None = None,
    init_loss_scaling: float | None = None,
    incr_every_n_steps: int = Scaler.incr_every_n_steps,
    decr_every_n_nan_or_inf: int = Scaler.decr_every_n_nan_or_inf,
    incr_ratio: float = Scaler.incr_ratio,
    decr_ratio: float = Scaler.decr_ratio,
    *,
    target: str | None = None,
) -> Amp:
    """An optimizer that trains in mixed precision.

    The loss scale is dynamic and starts at 2**16 by default; in bfloat16 and at O0 it is a fixed 1.
    ``target`` is ``cuda`` by default, or ``webgpu`` if ``minimize`` is given that device.
    """
    if not isinstance(optimizer, Optimizer | str | Mapping):
        raise AmpcError(f"optimizer must be one of ampc.optim's, not {optimizer!r}")
    if not isinstance(op_lists, OpLists | None):
        raise AmpcError(f"op_lists must be an ampc.OpLists, not {type(op_lists).__name__}")
    settings, cautions = Settings(dtype, level, target or "cuda"), list[str]()
    require_dtype(settings)
    scaler = Scaler(
        *choose_scaling(settings, use_dynamic_loss_scaling, init_loss_scaling, cautions.append),
        incr_every_n_steps,
        decr_every_n_nan_or_inf,
        incr_ratio,
        decr_ratio,
    )
    amp = Amp(
        from_table(optimizer),
        op_lists or OpLists(),
        settings,
        choose("placement", placement or "optimal", PLACEMENTS),
        keeps_masters(settings, master_weight, cautions.append),
        require_flag("master_grad", master_grad),
        scaler,
        tuple(cautions),
        names_target=target is not None,
    )
    for caution in cautions:
        warnings.warn(caution, AmpcWarning, stacklevel=2)
    return amp


@dataclass(frozen=True)
class Amp:
    """What ``decorate`` returns."""

    optimizer: Optimizer
    op_lists: OpLists
    settings: Settings
    placement: str
    master_weight: bool
    master_grad: bool
    scaler: Scaler
    cautions: tuple[str, ...] = ()
    """The warnings that these settings gave."""
    names_target: bool = False
    """If not, the target follows from the device that ``minimize`` is given."""

    def minimize(
        self,
        model: ModelSource,
        loss: str = DEFAULT_LOSS,
        weights: Weights | None = None,
        **options: Any,
    ) -> Step:
        """A step that does forward, backward and update. ``options`` are those of ``pipeline``."""
        step = finished_step(execute(self.pipeline(loss, weights, **options), model), self.cautions)
        self._warn(step.report.warnings)
        return step

    def backward(
        self,
        model: ModelSource,
        loss: str = DEFAULT_LOSS,
        weights: Weights | None = None,
        **options: Any,
    ) -> Gradients:
        """The first half of ``minimize``, with the same arguments."""
        if isinstance(options.get("data"), Iterator):
            options["data"] = list(options["data"])  # it may be needed again
        whole = self.pipeline(loss, weights, **options)
        half = Pipeline(whole.settings, whole.calls[:-_SECOND_HALF])
        first_half = functools.partial(execute, half, load_model(model))
        result = first_half()
        self._warn(result._context.warnings)
        return Gradients(result, first_half)

    def apply_gradients(self, gradients: Gradients) -> Step:
        """The second half: a step, whose ``update_graph()`` is this optimizer's part of it."""
        if not isinstance(gradients, Gradients):
            raise AmpcError("apply_gradients takes what backward returned")
        result = gradients._take()
        context = result._context
        settings = self._settings(context.settings.target)
        if (context.settings, context.get(Scaler)) != (settings, self.scaler):
            raise AmpcError(
                "the gradients were made at another level, dtype or loss scale, or another target"
            )
        known = len(context.warnings)
        run_passes(context, self.pipeline().calls[-_SECOND_HALF:])
        self._warn(context.warnings[known:])
        return finished_step(result, self.cautions)

    def pipeline(
        self,
        loss: str = DEFAULT_LOSS,
        weights: Weights | None = None,
        *,
        train: Sequence[str] = (),
        freeze: Sequence[str] = (),
        grad: Mapping[str, str] | None = None,
        state: Mapping[str, str] | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        data: Any = None,
        probe: bool = True,
        headroom: float | None = None,
        device: str = "auto",
    ) -> Pipeline:
        """The passes that ``minimize`` runs. docs/training.md describes the arguments."""
        scaler, lowers = self.scaler, self.settings.level != "O0"
        if data is not None and not probe:
            raise AmpcError("--no-probe never runs the model, so it cannot be combined with --data")
        if isinstance(data, list | tuple):
            data = [_plain(batch) for batch in data]
        request = _given(
            loss=loss,
            weights=_plain(weights),
            train=train or None,
            freeze=freeze or None,
            grad=grad or None,
            state=state or None,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing or None,
        )
        scaling = {
            "use_dynamic_loss_scaling": scaler.dynamic,
            "init_loss_scaling": scaler.initial,
            "incr_every_n_steps": scaler.incr_every_n_steps,
            "decr_every_n_nan_or_inf": scaler.decr_every_n_nan_or_inf,
            "incr_ratio": scaler.incr_ratio,
            "decr_ratio": scaler.decr_ratio,
            "master_grad": self.master_grad,
        }
        calibration = _given(
            data=_plain(data),
            probe=require_flag("probe", probe),
            headroom=headroom,
            device=None if device == "auto" else choose_device(device),
        )
        update = {"optimizer": to_table(self.optimizer), "master_weight": self.master_weight}
        calls = [
            Call("normalize"),
            Call("loss", request),
            *([Call("fuse"), Call("select-masks")] if lowers else []),
            Call("legalize"),
            Call("backward", {"scaled": scaler.scales}),
            Call("simplify"),
            Call("scale-loss", to_table(scaling)),
            *([Call("calibrate", calibration)] if lowers else []),
            Call("classify", self.op_lists.as_options()),
            Call("place", {"placement": self.placement}),
            Call("cast"),
            Call("update", update),
            Call("clean"),
        ]
        return Pipeline(self._settings(default_target(device)), tuple(calls))

    def _settings(self, default: str) -> Settings:
        return self.settings if self.names_target else replace(self.settings, target=default)

    def _warn(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self.cautions:
                warnings.warn(message, AmpcWarning, stacklevel=3)


class Gradients:
    """What ``backward`` returns: a graph that takes a batch and gives the loss and the gradients.

    The parameters and the loss scale are inputs that default to their starting values.
    """

    model: ir.Model
    loss: str
    outputs: dict[str, str]
    """By parameter, the output that holds its unscaled fp32 gradient."""

    def __init__(self, result: Result, again: Callable[[], Result]) -> None:
        context = result._context
        draft = context.get(Draft)
        self.model = standalone_gradients(context.model, draft, context.get(Scaler).initial)
        self.loss, self.outputs = draft.loss, dict(draft.gradients)
        self._unused, self._again = [result], again

    def to_proto(self) -> onnx.ModelProto:
        return to_proto(self.model)

    def save(self, path: PathLike) -> None:
        save_model(self.model, path)

    def _take(self) -> Result:
        """The second half changes the model in place, so a second use needs the first anew."""
        return self._unused.pop() if self._unused else self._again()


def finished_step(result: Result, cautions: Sequence[str] = ()) -> Step:
    """The step of a pipeline that has run, with its report."""
    for caution in cautions:
        result._context.warn(caution)
    step = step_of(result._context)
    step.report = result.report
    return step


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _plain(item: Any) -> Any:
    """A path as text, which a pipeline file can hold."""
    return os.fspath(item) if isinstance(item, os.PathLike) else item
