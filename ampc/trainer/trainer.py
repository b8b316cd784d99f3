"""Running a step again and again, with its state kept on the device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds
from ampc.graph.io.load import ModelSource
from ampc.graph.tensors import FLOAT, Array, convert_array
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import resolve_device
from ampc.runtime.emulate import holds_low
from ampc.runtime.executor import Executor
from ampc.runtime.pool import trim_pool
from ampc.step import checkpoint
from ampc.step.checkpoint import Checkpoint, Progress, checkpoint_file
from ampc.step.manifest import CAUSAL_LM, STOP_UPDATE
from ampc.step.step import Step
from ampc.support.errors import AmpcError, AmpcWarning, require_count, require_number
from ampc.support.files import PathLike, signals_deferred
from ampc.support.settings import TARGETS, choose, choose_device
from ampc.trainer import prediction, step_graphs
from ampc.trainer.averaging import mean_loss, part_of, summary_of
from ampc.trainer.batches import Batches, each_batch, prepared, row_count
from ampc.trainer.export import trained_model
from ampc.trainer.fp32_evaluation import fp32_evaluation
from ampc.trainer.frozen import FrozenWeights
from ampc.trainer.labels import LabelChecks, shape_graph
from ampc.trainer.overflow import diagnose
from ampc.trainer.ranks import Ranks
from ampc.trainer.replay import require_replayable
from ampc.trainer.stepper import Buffers, Stepper
from ampc.training.optim.optimizers import require_flag

_IN_FP32 = "the evaluation in fp32"
_PREDICTION_IN_FP32 = "the prediction in fp32"


@dataclass(frozen=True)
class Outcome:
    loss: float
    """Unscaled."""
    scaled_loss: float
    found_inf: bool
    """Whether a gradient overflowed, so that the step was skipped."""
    loss_scale: float
    """The scale of the next step."""
    learning_rate: float | None
    """The rate of this step. None if the model brought its own update."""
    grad_norm: float | None = None
    """The L2 norm of all unscaled gradients, before clipping. Infinite on a skipped step, and None
    if the step was compiled without it."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None
    """Only for cross-entropy."""
    rows: int
    perplexity: float | None = None
    """Only for ``causal_lm`` without label smoothing."""
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """What the user's own metric gave."""


@dataclass(frozen=True)
class _Snapshot:
    """Replaced in one assignment, so that an error or a signal never leaves half a step."""

    current: Buffers
    spare: Buffers
    """What a step writes to. It is the current buffer only where that is known to be safe."""
    progress: Progress
    loss_scale: float
    learning_rate: float | None
    is_whole: bool = True
    """False while state is being written over, and for good if that fails."""


class Trainer:
    """Trains with a compiled step, given as a ``Step`` or a path.

    ``schedule`` maps the number of applied steps to a learning rate. ``seed`` seeds Dropout and
    other random ops. With ``comm``, an mpi4py communicator, each rank feeds its own rows, and all
    must call ``step``, ``evaluate``, ``save`` and ``load`` together. ``target``, by default the
    step's, is the runtime whose device ``auto`` looks for, that the CPU emulates, and that
    ``export`` converts for. ``cuda_graph`` records the step at the first batch's shapes, and then
    replays it with one launch.
    """

    _now: _Snapshot

    def __init__(
        self,
        step: Step | PathLike,
        device: str = "auto",
        *,
        schedule: Callable[[int], float] | None = None,
        seed: int = 0,
        comm: Any = None,
        target: str | None = None,
        cuda_graph: bool = False,
    ) -> None:
        self._ranks = Ranks(comm)
        with self._ranks.together():
            require_count("seed", seed, least=0)
            if not isinstance(step, Step | str | os.PathLike):
                raise AmpcError(
                    f"a Trainer takes a compiled step or its path, not {type(step).__name__}; "
                    "make one with ampc.decorate(optimizer).minimize(model, loss=...)"
                )
            self._step = step if isinstance(step, Step) else Step.load(step)
            self._manifest = self._step.manifest
            self.target = choose("target", target or self._manifest.target, TARGETS)
            is_low, ranks = holds_low(self._step.model), self._ranks
            dtype = self._manifest.dtype if is_low else "float16"  # which every device has
            found = resolve_device(
                device, self.target, dtype, ranks.local_rank, ranks.local_size, stand_in="cuda"
            )
            self._device = dataclasses.replace(found, is_pooled=True)
            weakref.finalize(self, trim_pool, found.name, found.index).atexit = False
            self.device = self._device.name
            self._data_inputs = self._step.data_inputs
            self._said: set[str] = set()
            self._label_checks = LabelChecks(self._step, self._say_once)
            self._kept_on_overflow = step_graphs.kept_on_overflow(self._manifest)
            self.emulated = self._device.emulates and is_low
            self.schedule = self._step.schedule if schedule is None else schedule
            self._frozen = FrozenWeights(self._device)
            self._stepper = Stepper(
                self._step,
                self._device,
                ranks,
                self._frozen,
                replays=require_flag("cuda_graph", cuda_graph) and self._can_replay(device),
                executor=self._executor,
                prepared=lambda feeds: self._prepared(feeds, self._data_inputs),
                say_once=self._say_once,
            )
            current, overwritten = self._allocate(self._step.state), self._stepper.overwritten
            spare = current | self._allocate(name for name in current if name not in overwritten)
            for name, tensor in self._step.state.items():
                current[name].write(tensor.numpy())
            self._begin(current, spare, Progress(seed=int(seed)))
        if len(set(self._ranks.gather(self._manifest.fingerprint))) > 1:
            raise AmpcError("the ranks were given different steps")

    def __repr__(self) -> str:
        where = f"emulating {self._manifest.dtype} on cpu" if self.emulated else f"on {self.device}"
        return f"<Trainer {where}, after {self.steps} steps>"

    @property
    def steps(self) -> int:
        """Steps taken, skipped ones included."""
        return self._now.progress.steps

    @property
    def applied_steps(self) -> int:
        return self._now.progress.applied_steps

    @property
    def seed(self) -> int:
        return self._now.progress.seed

    @property
    def loss_scale(self) -> float:
        return self._now.loss_scale

    @property
    def schedule(self) -> Callable[[int], float] | None:
        return self._schedule

    @schedule.setter
    def schedule(self, schedule: Callable[[int], float] | None) -> None:
        if schedule is not None:
            self._rate_input()
            if not callable(schedule):
                raise AmpcError(f"a schedule is a callable of the step count, not {schedule!r}")
        self._schedule = schedule

    @property
    def learning_rate(self) -> float | None:
        """The base rate of the next step. Setting it ends any schedule."""
        if self._schedule is None:
            return self._now.learning_rate
        return _checked_rate(self._schedule(self.applied_steps), "the schedule's learning rate")

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._write_rate(_checked_rate(rate, "learning_rate"))
        self._schedule = None

    @property
    def stop_update(self) -> bool:
        """While true, the loss scale stays as it is. Overflowing steps are still skipped."""
        name = self._manifest.counters.get(STOP_UPDATE)
        return name is None or bool(self._now.current[name].number())

    @stop_update.setter
    def stop_update(self, stop: bool) -> None:
        if name := self._manifest.counters.get(STOP_UPDATE):
            self._now.current[name].write(bool(stop))
        elif not stop:
            warnings.warn("this step's loss scale is fixed", AmpcWarning, stacklevel=2)

    def step(self, feeds: Batches) -> Outcome:
        """One update, from a batch or from the mean gradient of an iterable of micro-batches."""
        rate = self.learning_rate
        if rate is not None and rate != self._now.learning_rate:
            self._write_rate(rate)
        now = self._whole()
        tried = self._stepper.run(feeds, now.current, now.spare)
        with self._writing_over() if tried.apply else contextlib.nullcontext():
            if tried.apply:
                tried.apply()
            self._advance(tried.found_inf, tried.loss_scale)
        norm = math.inf if tried.found_inf else tried.grad_norm
        grad_norm = None if self._manifest.grad_norm is None else norm
        scaled_loss = tried.loss * now.loss_scale
        return Outcome(tried.loss, scaled_loss, tried.found_inf, tried.loss_scale, rate, grad_norm)

    def parameters(self) -> dict[str, Array]:
        """Copies of the trained parameters, in fp32."""
        read = functools.lru_cache(maxsize=1)(self._read)
        return {
            name: np.array(parameter.view(read(parameter.state)), np.float32)
            for name, parameter in self._manifest.parameters.items()
        }

    def gradients(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """This batch's unscaled fp32 gradients, before clipping and decay. Changes no state."""
        parameters = self._manifest.parameters
        spans = {name: p.gradient for name, p in parameters.items() if p.gradient is not None}
        tensors = list(dict.fromkeys(span.tensor for span in spans.values()))
        if not tensors:
            raise AmpcError("the step does not record which tensors are its gradients")
        executor = self._executor("the gradients", lambda step: step.cut(tensors))
        inputs = self._whole().current | self._prepared(feeds, self._data_inputs)
        fetched = executor.run_bound(inputs, {}, tensors)
        return {name: parameters[name].view(fetched[s.tensor], s) for name, s in spans.items()}

    def predict(self, feeds: Mapping[str, Any], *, use_fp16_test: bool = True) -> dict[str, Array]:
        """The model's outputs for a batch, which needs no labels, as ``evaluate`` computes them.

        If the step has dropped an output that the loss does not read, all are computed in fp32.
        """
        names = self._output_names
        is_own = use_fp16_test or self._manifest.level == "O0"
        if is_own and prediction.computes(self._step, names):
            executor = self._executor("the prediction", lambda s: prediction.prediction(s, names))
        else:
            executor = self._executor(
                _PREDICTION_IN_FP32, lambda s: prediction.fp32_prediction(s, self._weights(), names)
            )
        own = {value.name: value for value in self._data_inputs}
        fed = [own.get(v.name, v) for v in executor.inputs if v.name not in self._now.current]
        batch = prepared(feeds, fed, self._manifest)
        return executor.run_bound(self._whole().current | batch, {}, names)

    @functools.cached_property
    def _output_names(self) -> list[str]:
        return prediction.output_names(self._step)

    def evaluate(
        self, feeds: Batches, *, use_fp16_test: bool = True, metric: prediction.Metric | None = None
    ) -> Evaluation:
        """The loss over one batch or many, with Dropout off and running statistics in use.

        It is computed in the step's precision, or in fp32 if ``use_fp16_test`` is false.
        ``metric(outputs, data)`` is called once, on all batches joined, and returns a number or a
        dict of numbers.
        """
        parts, hits, rows, seen = [], np.zeros(2), 0, []
        with self._ranks.together():
            if use_fp16_test or self._manifest.level == "O0":
                executor = self._executor("the evaluation", step_graphs.evaluation)
            else:
                executor = self._executor(_IN_FP32, lambda s: fp32_evaluation(s, self._weights()))
            inputs = [value for value in self._data_inputs if value.name in executor.input_names]
            extra = [step_graphs.HITS] if step_graphs.HITS in executor.output_names else []
            for given in each_batch(feeds):
                batch = self._prepared(given, inputs)
                fetched = executor.run_bound(
                    self._whole().current | batch, {}, [*summary_of(self._manifest), *extra]
                )
                parts.append(part_of(fetched, batch, self._manifest))
                hits += fetched.get(step_graphs.HITS, 0)
                rows += row_count(batch, self._manifest)
                if metric is not None:
                    data = {name: np.array(item) for name, item in given.items()}
                    seen.append((self.predict(given, use_fp16_test=use_fp16_test), data))
        gathered = self._ranks.gather((parts, hits, rows))
        parts = [part for own, _, _ in gathered for part in own]
        if not parts:
            raise AmpcError("there are no batches to evaluate")
        right, counted = np.sum([own for _, own, _ in gathered], axis=0)
        accuracy = float(right / counted) if counted else None
        loss, rows = mean_loss(parts), sum(own for _, _, own in gathered)
        metrics = {} if metric is None else self._measured(metric, seen)
        return Evaluation(loss, accuracy, rows, self._perplexity(loss), metrics)

    def _perplexity(self, loss: float) -> float | None:
        objective = self._manifest.objective
        if objective is None or objective.kind != CAUSAL_LM or objective.label_smoothing:
            return None
        with np.errstate(over="ignore"):
            return float(np.exp(loss))

    def _measured(self, metric: prediction.Metric, seen: list[Any]) -> dict[str, float]:
        """The leader's figures, so that the ranks agree even if the metric is random."""
        pairs, figures = [pair for own in self._ranks.gather(seen) for pair in own], {}
        with self._ranks.together():
            if self._ranks.leads:
                outputs, data = map(prediction.joined, zip(*pairs, strict=True))
                figures = prediction.measured(metric, outputs, data)
        return self._ranks.from_leader(figures)

    def diagnose(self, feeds: Batches) -> str | None:
        """In words, the first thing that is not finite: state, an input or a node's result."""
        batches = (self._prepared(batch, self._data_inputs) for batch in each_batch(feeds))
        return diagnose(self._step, self._read, batches, self._device)

    def save(self, path: PathLike, notes: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint, whole or not at all. ``load`` gives back ``notes``, any JSON data."""
        progress = dataclasses.replace(self._now.progress, notes=dict(notes or {}))
        with self._ranks.together():
            if self._ranks.leads:
                checkpoint.save(checkpoint_file(path), self._step, self._read, progress)

    def load(self, path: PathLike) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. One that is refused changes nothing."""
        now, ranks, progress = self._now, self._ranks, self._now.progress
        with ranks.together():
            # The others may be on machines that do not have the file.
            stored = Checkpoint(checkpoint_file(path), self._step) if ranks.leads else None
        with self._writing_over() if self._stepper.overwritten else contextlib.nullcontext():
            with ranks.together():
                for name, array in stored.state() if stored else ():
                    now.spare[name].write(array)
            for buffer in now.spare.values() if ranks.size > 1 else ():
                array = buffer.read()
                ranks.broadcast(array)
                buffer.write(array)
            progress = ranks.from_leader(stored.progress if stored else progress)
            self._begin(now.spare, now.current, progress)
        return progress.notes

    def _trained_model(self, source: ModelSource | None) -> ir.Model:
        return trained_model(self._step, self._weights(), source)

    def _weights(self) -> dict[str, Array]:
        """The state that the forward model stores."""
        manifest = self._manifest
        needed = {p.state for p in manifest.parameters.values()} | {*manifest.statistics.values()}
        return {
            name: convert_array(self._read(name), self._step.state[name].dtype) for name in needed
        }

    def _allocate(self, names: Iterable[str]) -> Buffers:
        starts = {name: self._step.state[name] for name in names}
        return {n: Buffer(self._device, t.dtype, t.shape.numpy()) for n, t in starts.items()}

    def _can_replay(self, device: str) -> bool:
        if self._ranks.size > 1:
            raise AmpcError("cuda_graph needs a single rank: the gradients cross through the host")
        require_replayable(self._step.model)
        if self.device != "cuda" and choose_device(device) != "auto":
            raise AmpcError(f"cuda_graph needs the device cuda, not {self.device}")
        if self.device != "cuda":
            self._say_once(f"cuda_graph does nothing on {self._device.title}")
        return self.device == "cuda"

    @contextlib.contextmanager
    def _writing_over(self) -> Iterator[None]:
        """Ctrl-C waits for the block, which must end by replacing the snapshot."""
        with signals_deferred():
            self._now = dataclasses.replace(self._now, is_whole=False)
            yield

    def _whole(self) -> _Snapshot:
        if not self._now.is_whole:
            raise AmpcError("an earlier failure left the state half written; load a checkpoint")
        return self._now

    def _begin(self, current: Buffers, spare: Buffers, progress: Progress) -> None:
        scale, rate = self._manifest.loss_scale, self._manifest.learning_rate
        self._executors: dict[str, Executor] = {}  # opened anew, with seeds that suit this step
        self._now = _Snapshot(
            current,
            spare,
            progress,
            loss_scale=current[scale].number() if scale else 1.0,
            learning_rate=float(str(current[rate].read().flat[0])) if rate else None,
        )

    def _advance(self, found_inf: bool, loss_scale: float) -> None:
        now = self._now
        current, spare = dict(now.spare), dict(now.current)
        for name in self._kept_on_overflow if found_inf else ():
            current[name], spare[name] = spare[name], current[name]
        for stale in (_IN_FP32, _PREDICTION_IN_FP32):  # they store the weights
            self._executors.pop(stale, None)
        applied = self.applied_steps + (not found_inf)
        progress = Progress(self.steps + 1, applied, self.seed)
        self._now = _Snapshot(current, spare, progress, loss_scale, now.learning_rate)

    def _executor(self, what: str, cut: Callable[[Step], ir.Model]) -> Executor:
        """Random generators live in the session, so a resumed run or a rank needs its own seed."""
        if what not in self._executors:
            key = repr((self.seed, self.steps, self._ranks.rank, what)).encode()
            seed = int.from_bytes(hashlib.sha256(key).digest()[:4], "little")
            model = step_graphs.fitted(cut(self._step), self._device)
            fed = {} if what in (_IN_FP32, _PREDICTION_IN_FP32) else self._frozen.taken_from(model)
            self._executors[what] = Executor(model, self._device, f"running {what}", seed, fed=fed)
        return self._executors[what]

    def _prepared(self, feeds: Any, inputs: Sequence[ir.Value]) -> dict[str, Any]:
        batch = prepared(feeds, inputs, self._manifest)
        self._label_checks.check(batch, self._measure_shape)
        return batch

    def _measure_shape(self, name: str, batch: Feeds) -> tuple[int, ...] | None:
        executor = self._executor(f"the model as far as {name!r}", lambda s: shape_graph(s, name))
        inputs = self._now.current | batch
        if not executor.input_names <= inputs.keys():  # evaluation needs no input for Dropout
            return None
        (shape,) = executor.run_bound(inputs, {}, executor.output_names).values()
        return tuple(shape.tolist())

    def _say_once(self, message: str) -> None:
        if message not in self._said and self._ranks.leads:
            self._said.add(message)
            warnings.warn(message, AmpcWarning, stacklevel=5)

    def _read(self, name: str) -> Array:
        return self._whole().current[name].read()

    def _rate_input(self) -> str:
        if self._manifest.learning_rate is None:
            raise AmpcError(
                "the model brought its own update, so ampc cannot set its learning rate"
            )
        return self._manifest.learning_rate

    def _write_rate(self, rate: float) -> None:
        self._now.current[self._rate_input()].write(rate)
        self._now = dataclasses.replace(self._now, learning_rate=rate)


def _checked_rate(rate: Any, what: str) -> float:
    most = float(np.finfo(FLOAT.numpy()).max)
    require_number(what, rate, lambda x: 0 <= x <= most, "a finite number of at least 0")
    return float(rate)
