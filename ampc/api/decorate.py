"""Compiling a training step: ``ampc.decorate(optimizer).minimize(model, loss=...)``."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from ampc.api.convert import checked_lists, require_probe
from ampc.api.result import Result, execute
from ampc.data.remembered import Remembered
from ampc.graph.io.load import ModelSource, load_model
from ampc.graph.io.save import save_model, to_proto
from ampc.passes import facts
from ampc.passes.manager import Call, require_dtype, run_passes
from ampc.passes.pipeline import Pipeline, call_with
from ampc.passes.scale_loss import scaler_for
from ampc.precision.op_lists import OpLists
from ampc.step.step import Step
from ampc.support.config import check_keys
from ampc.support.errors import AmpcError, AmpcWarning
from ampc.support.files import PathLike
from ampc.support.options.commands import DECORATE, MINIMIZE
from ampc.support.options.model import checked, chosen, options_of
from ampc.support.options.training import DEFAULT_LOSS, ScaleLoss
from ampc.support.settings import Settings, default_target
from ampc.training.backward import standalone_gradients
from ampc.training.optim.optimizer_table import from_table, to_table
from ampc.training.optim.optimizers import Optimizer
from ampc.training.scaling import Scaler
from ampc.training.update import keeps_masters
from ampc.training.weights import Weights

_TO_GRADIENTS: tuple[str, ...] = (
    "normalize", "loss", "fuse", "select-masks", "legalize", "backward", "simplify", "scale-loss",
    "call-back", "calibrate", "check-labels", "classify", "place", "check-gradients", "cast",
    "recompute",
)  # fmt: skip
_FOR_LOWERING = ("fuse", "select-masks", "calibrate", "check-gradients")
_ONLY_WITH = {"call-back": "callbacks", "check-labels": "data", "recompute": "recompute"}
"""The passes that have nothing to do without an option."""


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
    incr_every_n_steps: int = ScaleLoss.incr_every_n_steps,
    decr_every_n_nan_or_inf: int = ScaleLoss.decr_every_n_nan_or_inf,
    incr_ratio: float = ScaleLoss.incr_ratio,
    decr_ratio: float = ScaleLoss.decr_ratio,
    *,
    target: str | None = None,
) -> Amp:
    """An optimizer that trains in mixed precision.

    The loss scale is dynamic and starts at 2**16 by default; in bfloat16 and at O0 it is a fixed 1.
    ``target`` is ``cuda`` by default, or ``webgpu`` if ``minimize`` is given that device.
    """
    options = checked(locals(), DECORATE)
    if not isinstance(optimizer, Optimizer | str | Mapping):
        raise AmpcError(f"optimizer must be one of ampc.optim's, not {optimizer!r}")
    settings, cautions = Settings(dtype, level, target or "cuda"), list[str]()
    require_dtype(settings)
    scaling = ScaleLoss(**checked(options, options_of(ScaleLoss)))
    scaler = scaler_for(scaling, settings, cautions.append)
    amp = Amp(
        from_table(optimizer),
        checked_lists(op_lists),
        settings,
        options["placement"],
        keeps_masters(settings, options["master_weight"], cautions.append),
        scaling.master_grad,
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
        loss: str | ModelSource = DEFAULT_LOSS,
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
        loss: str | ModelSource = DEFAULT_LOSS,
        weights: Weights | None = None,
        **options: Any,
    ) -> Gradients:
        """The first half of ``minimize``, with the same arguments."""
        if isinstance(options.get("data"), Iterator):
            options["data"] = list(options["data"])  # it may be needed again
        half = self._to_gradients(loss=loss, weights=weights, **options)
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
        if (context.settings, context.get(facts.SCALER)) != (settings, self.scaler):
            raise AmpcError(
                "the gradients were made at another level, dtype or loss scale, or another target"
            )
        known = len(context.warnings)
        run_passes(context, self._to_step())
        self._warn(context.warnings[known:])
        return finished_step(result, self.cautions)

    def apply_optimize(self, gradients: Gradients) -> Step:
        """PaddlePaddle's other name for ``apply_gradients``."""
        return self.apply_gradients(gradients)

    def pipeline(
        self,
        loss: str | ModelSource = DEFAULT_LOSS,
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
        tolerance: float | None = None,
        **options: Any,
    ) -> Pipeline:
        """The passes that ``minimize`` runs. Any other option of those passes is a keyword too."""
        named = {name: item for name, item in locals().items() if name in MINIMIZE}
        half = self._to_gradients(**named, **options)
        return replace(half, calls=(*half.calls, *self._to_step()))

    def _to_gradients(self, **options: Any) -> Pipeline:
        check_keys(options, MINIMIZE, "minimize")
        given: dict[str, Any] = {"loss": DEFAULT_LOSS, **chosen(options, MINIMIZE)}
        given |= self.op_lists.as_options()
        require_probe(given)
        if isinstance(given.get("data"), Iterator):
            given["data"] = Remembered(given["data"])
        scaling = asdict(self.scaler)
        scaling["use_dynamic_loss_scaling"] = scaling.pop("dynamic")
        scaling["init_loss_scaling"] = scaling.pop("initial")
        given |= scaling | {"scaled": self.scaler.scales, "master_grad": self.master_grad}
        given["placement"] = self.placement
        if "tolerance" in given and not given.get("probe", True):
            raise AmpcError("--no-probe never runs the model, so it cannot check a --tolerance")
        idle = [name for name, option in _ONLY_WITH.items() if option not in given]
        names = tuple(name for name in _TO_GRADIENTS if name not in idle)
        if self.settings.level == "O0":
            names = tuple(name for name in names if name not in _FOR_LOWERING)
        settings = self._settings(default_target(given.get("device", "auto")))
        return Pipeline(settings, tuple(call_with(name, given) for name in names))

    def _to_step(self) -> list[Call]:
        update = {"optimizer": to_table(self.optimizer), "master_weight": self.master_weight}
        return [Call("update", update), Call("clean"), Call("finish-step")]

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
        draft = context.get(facts.GRADIENTS)
        self.model = standalone_gradients(context.model, draft, context.get(facts.SCALER).initial)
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
    step = result._context.get(facts.STEP)
    step.report = result.report
    return step
