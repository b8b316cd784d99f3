"""The runs that make up one step: whole, replayed, or in halves for micro-batches and ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ampc.data.feeds import Feeds
from ampc.graph.tensors import FLOAT
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import Device
from ampc.runtime.executor import Executor
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.trainer import step_graphs
from ampc.trainer.averaging import Average, mean_loss, part_of, summary_of
from ampc.trainer.batches import Batches, each_batch
from ampc.trainer.frozen import FrozenWeights
from ampc.trainer.in_place import InPlace
from ampc.trainer.ranks import Ranks
from ampc.trainer.replay import Replay

Buffers = dict[str, Buffer]


@dataclass(frozen=True)
class Tried:
    """A step that has written over nothing yet."""

    loss: float
    found_inf: bool
    grad_norm: float
    loss_scale: float
    apply: Callable[[], object] | None
    """What is left to do, which writes over the state."""


@dataclass(eq=False)
class Stepper:
    step: Step
    device: Device
    ranks: Ranks
    frozen: FrozenWeights
    replays: bool
    executor: Callable[[str, Callable[[Step], ir.Model]], Executor]
    """Opens a part of the step once, under a name."""
    prepared: Callable[[Any], Feeds]
    say_once: Callable[[str], None]

    def __post_init__(self) -> None:
        self._in_place = None if self.replays else InPlace.of(self.step, self.device)
        self.overwritten = self._in_place.overwritten if self._in_place else frozenset()
        """The state that needs no spare buffer."""
        scalars = self._in_place.scalars if self._in_place else {}
        self._scalars = {n: Buffer(self.device, v.dtype or FLOAT, ()) for n, v in scalars.items()}
        self._verdict = Buffer(self.device, FLOAT, (3,))
        self._verdict.write([0.0, 0.0, 1.0])
        self._replay: Replay | None = None

    @functools.cached_property
    def average(self) -> Average:
        return Average(self.step, self.device)

    def run(self, feeds: Batches, current: Buffers, spare: Buffers) -> Tried:
        """The next state goes to ``spare``, but for what a skipped step keeps."""
        in_place, following = self._in_place, self.step.manifest.state
        outputs = {following[name]: buffer for name, buffer in spare.items()}
        later = [following[name] for name in in_place.applied] if in_place else []
        applied = {name: outputs.pop(name) for name in later}
        outputs |= {**self._scalars, step_graphs.VERDICT: self._verdict}
        if self.ranks.size == 1 and isinstance(feeds, Mapping):
            batch = self.prepared(feeds)
            loss = self._at_once(current, batch, outputs)
        else:
            loss, batch = self._in_halves(current, feeds, outputs)
        overflowed, grad_norm, loss_scale = self._verdict.read().tolist()
        apply = None
        if in_place is not None and not overflowed:
            executor = self.executor("the optimizer", in_place.second_part)
            inputs = current | batch | self.average.means | self._scalars
            apply = functools.partial(executor.run_bound, inputs, applied)
        return Tried(loss, bool(overflowed), grad_norm, loss_scale, apply)

    def _at_once(self, state: Buffers, batch: Feeds, outputs: Buffers) -> float:
        if self.replays:
            self._replay = self._replay or Replay(self.step, self.device, batch, self.frozen)
            if self._replay.takes(batch):
                return self._replay.run(state, batch, outputs)
            self.say_once("cuda_graph replays only batches of the first one's shapes")
        if self._in_place is None:
            executor = self.executor("the step", step_graphs.whole_step)
        else:
            executor = self.executor("the step", self._in_place.first_part)
            outputs = outputs | self.average.means
        loss = self.step.manifest.loss
        return float(executor.run_bound(state | batch, outputs, [loss])[loss].item())

    def _in_halves(self, state: Buffers, feeds: Batches, outputs: Buffers) -> tuple[float, Feeds]:
        """Also gives the inputs that a model's own update reads, such as its learning rate."""
        manifest, in_place, parts, settings = self.step.manifest, self._in_place, [], {}
        if self.replays:
            self.say_once("cuda_graph does not replay micro-batches")
        with self.ranks.together():
            average, first = self.average, self.executor("a micro-batch", Step.gradient_graph)
            update = in_place.verdict_part if in_place else step_graphs.update_half
            second = self.executor("the update", update)
            wanted = in_place.inputs if in_place else second.input_names
            average.reset()
            for given in each_batch(feeds):
                batch = self.prepared(given)
                fetched = first.run_bound(
                    state | batch, average.destination(), summary_of(manifest)
                )
                parts.append(part_of(fetched, batch, manifest))
                average.take(parts[-1][1])
                settings = {name: batch[name] for name in batch if name in wanted}
        gathered = self.ranks.gather((parts, settings))
        with_rows = [(own, settings) for own, settings in gathered if own]
        if not with_rows:
            raise AmpcError("a step needs at least one batch")
        if (why := manifest.unsplittable) and sum(len(own) for own, _ in with_rows) > 1:
            self.say_once(f"splitting a batch over micro-batches or ranks changes the loss: {why}")
        if self.ranks.size > 1:
            average.join(self.ranks, [own for own, _ in gathered])
        settings = with_rows[0][1]
        second.run_bound(state | average.means | settings, outputs)
        return mean_loss([part for own, _ in with_rows for part in own]), settings
