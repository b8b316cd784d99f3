"""The weighted mean of what a step's first half gives, over micro-batches and over ranks."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ampc.data.feeds import Feeds
from ampc.graph.query import values_by_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, LOW_TYPES, Array
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import Device
from ampc.runtime.executor import Executor
from ampc.step.manifest import Manifest
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.trainer.batches import row_count
from ampc.trainer.ranks import Ranks
from ampc.trainer.step_graphs import weighted_sum

Part = tuple[float, float]
"""The loss of a batch, and the batch's weight."""


def summary_of(manifest: Manifest) -> list[str]:
    """The tensors that ``part_of`` needs."""
    return [name for name in (manifest.loss, manifest.denominator) if name]


def part_of(fetched: Mapping[str, Array], batch: Feeds, manifest: Manifest) -> Part:
    denominator = manifest.denominator
    weight = fetched[denominator].item() if denominator else row_count(batch, manifest)
    return float(fetched[manifest.loss].item()), float(weight)


def mean_loss(parts: Sequence[Part]) -> float:
    """A batch of weight 0, such as one whose labels are all ignored, has no say."""
    total = sum(weight for _, weight in parts)
    return sum(loss * weight for loss, weight in parts if weight) / total if total else parts[0][0]


class Average:
    """Keeps the running mean of the ``exchange`` tensors on the device."""

    def __init__(self, step: Step, device: Device) -> None:
        self._manifest, self._device = step.manifest, device
        named = values_by_name(step.model.graph)
        found = {name: static_dims(named[name]) for name in step.manifest.exchange.tensors}
        self._shapes = {name: shape for name, shape in found.items() if shape is not None}
        if not found or len(self._shapes) < len(found):
            raise AmpcError(
                "this step cannot be split at its gradients, which micro-batches and ranks need"
            )
        self.means = self._allocate()
        self._weight = 0.0

    def _allocate(self) -> dict[str, Buffer]:
        return {name: Buffer(self._device, FLOAT, shape) for name, shape in self._shapes.items()}

    @functools.cached_property
    def _latest(self) -> dict[str, Buffer]:
        return self._allocate()

    @functools.cached_property
    def _adder(self) -> Executor:
        return Executor(weighted_sum(self._shapes.values()), self._device, "accumulating gradients")

    def reset(self) -> None:
        self._weight = 0.0

    def destination(self) -> dict[str, Buffer]:
        """Where the next micro-batch's tensors go. The first needs no adding."""
        return self._latest if self._weight else self.means

    def take(self, weight: float) -> None:
        """Count in what was just written to ``destination``."""
        before, self._weight = self._weight, self._weight + weight
        if before and weight:
            shares = {"keep": before / self._weight, "share": weight / self._weight}
            scalars = {name: np.array(share, np.float32) for name, share in shares.items()}
            means = {f"mean_{n}": buffer for n, buffer in enumerate(self.means.values())}
            latest = {f"new_{n}": buffer for n, buffer in enumerate(self._latest.values())}
            sums = {f"sum_{n}": buffer for n, buffer in enumerate(self.means.values())}
            self._adder.run_bound({**scalars, **means, **latest}, sums)

    def join(self, ranks: Ranks, parts: Sequence[Sequence[Part]]) -> None:
        """Leave every rank with the mean over all, given the ``parts`` of each."""
        manifest = self._manifest
        weights = [sum(weight for _, weight in own) for own in parts]
        if not any(weights):
            weights = [float(bool(own)) for own in parts]
        shares = [weight / sum(weights) for weight in weights]
        is_wide = manifest.master_grad or manifest.level == "O0"
        for name, buffer in self.means.items():
            is_low = name in manifest.exchange.gradients and not is_wide
            array = buffer.read()
            ranks.average(array, shares, LOW_TYPES[manifest.dtype] if is_low else FLOAT)
            buffer.write(array)
