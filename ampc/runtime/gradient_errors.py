"""How far a step's 16-bit gradient is from its fp32 one: an evaluator for the search."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import copy_model, keep_outputs
from ampc.graph.query import nodes, values_by_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, Array
from ampc.runtime.devices import Device
from ampc.runtime.runner import Feeds, Runner, runnable
from ampc.training.scaling import FLOOR, Scaler

_BACK_OFF = 32
_LOWEST_SCALE = 4 * FLOOR
"""A step that needs the very lowest scale would overflow on the next batch."""
_ROOM = 2**13
_VANISHED = 0.1
_LOOP_SECONDS = 60  # made-up inputs may never meet a Loop's condition
_SKETCH_WIDTH = 32


@dataclass(frozen=True)
class GradientError:
    error: float
    """Relative L2, over all parameters together. Infinite if no loss scale gave a finite one."""
    scale: float
    """The loss scale at which it was measured."""
    worst: str
    """The parameter that holds the most of it."""
    has_vanished: bool = False


class GradientErrors:
    """Holds the fp32 gradients of some batches, and compares lowered copies of the step."""

    def __init__(
        self,
        step: ir.Model,
        gradients: Mapping[str, str],
        scale: str | None,
        scaler: Scaler,
        device: Device,
        sketched: bool,
    ) -> None:
        """``sketched`` compares random projections of large gradients, to save their memory."""
        self._step, self._gradients, self._device = step, dict(gradients), device
        self._scale, self._scaler, self._sketched = scale, scaler, sketched
        named = values_by_name(step.graph)
        self._shapes = {name: static_dims(named[name]) or () for name in gradients}
        has_loop = any(node.op_type == "Loop" for node in nodes(step.graph))
        self._time_limit = _LOOP_SECONDS if has_loop else None
        self._reference: Runner | None = None
        self.batches: list[tuple[Feeds, dict[str, Array]]] = []
        self.not_finite = 0
        self._peak = 0.0

    def add(self, feeds: Feeds) -> None:
        """A batch is left out if its fp32 gradient is zero or not finite."""
        if self._reference is None:
            device = self._device.for_reference()
            self._reference = self._runner(copy_model(self._step), device, as_written=True)
        expected = self._run(self._reference, feeds, 1.0)
        if not all(np.isfinite(array).all() for array in expected.values()):
            self.not_finite += 1
        elif peak := max(float(np.abs(array).max(initial=0)) for array in expected.values()):
            self._peak = max(peak, self._peak)
            self.batches.append((feeds, expected))

    def errors(self, candidate: ir.Model) -> list[GradientError]:
        return list(self._errors(candidate, range(len(self.batches))))

    def worst(self, errors: GradientError) -> float:
        return errors.error

    def unlucky_error(self, candidate: ir.Model, indices: Iterable[int], enough: float) -> float:
        """One draw is enough: an error over all parameters averages many roundings."""
        worst = 0.0
        for found in self._errors(candidate, indices):
            if (worst := max(worst, found.error)) > enough:
                break
        return worst

    def _errors(self, candidate: ir.Model, indices: Iterable[int]) -> Iterator[GradientError]:
        self._reference = None  # one session at a time
        runner = self._runner(candidate, self._device)
        scales = self._scales()
        for index in indices:
            feeds, expected = self.batches[index]
            while True:
                found = _compare(expected, self._run(runner, feeds, scales[0]), scales[0])
                if math.isfinite(found.error) or len(scales) == 1:
                    break
                scales = scales[1:]  # and so for the next batch, as in training
            yield found

    def _scales(self) -> Sequence[float]:
        """To try in turn. A dynamic scale starts low enough for the parameters' own gradients."""
        scales = [self._scaler.initial if self._scale else 1.0]
        while self._scaler.dynamic and scales[0] > _LOWEST_SCALE and scales[0] * self._peak > _ROOM:
            scales[0] /= 2
        while scales[-1] > _LOWEST_SCALE:
            scales.append(max(scales[-1] / _BACK_OFF, _LOWEST_SCALE))
        return scales

    def _runner(self, model: ir.Model, device: Device, as_written: bool = False) -> Runner:
        """Takes ``model`` over."""
        named = values_by_name(model.graph)
        keep_outputs(model.graph, [named[name] for name in self._gradients.values()])
        model = runnable(model, device)
        named, self._outputs = values_by_name(model.graph), dict(self._gradients)
        following = dict(itertools.pairwise(model.graph))
        for name, shape in self._shapes.items() if self._sketched else ():
            gradient = named[self._gradients[name]]
            last = gradient.producer()
            if last and len(shape) > 1 and math.prod(shape[1:]) > 2 * _SKETCH_WIDTH:
                # At once, so that the whole gradient is freed before the next is made.
                b = Builder(model, before=following.get(last), prefix=f"{name}/sketch")
                sketch = _sketch(b.wrap(gradient), shape).value
                model.graph.outputs[model.graph.outputs.index(gradient)] = sketch
                self._outputs[name] = sketch.name or ""
        return Runner(model, device, prepared=True, as_written=as_written)

    def _run(self, runner: Runner, feeds: Feeds, scale: float) -> dict[str, Array]:
        scaling = {self._scale: np.array(scale, np.float32)} if self._scale else {}
        outputs = runner.run({**feeds, **scaling}, self._time_limit)
        return {name: outputs[output] for name, output in self._outputs.items()}


def _sketch(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """Rows times random signs, which keeps lengths and distances on average, and NaN always."""
    b, width = gradient.builder, math.prod(shape[1:])
    signs = np.random.default_rng(width).choice([-1, 1], (width, _SKETCH_WIDTH))
    projection = b.constant((signs / math.sqrt(_SKETCH_WIDTH)).astype(np.float32), FLOAT)
    return b.MatMul(b.Reshape(gradient, [-1, width]), projection)


def _compare(
    expected: Mapping[str, Array], scaled: Mapping[str, Array], scale: float
) -> GradientError:
    apart: dict[str, float] = {}
    wanted = got = 0.0
    for name, array in expected.items():
        actual = scaled[name].astype(np.float64).ravel() / scale
        if not np.isfinite(actual).all():
            return GradientError(math.inf, scale, name)
        apart[name] = _squares(actual - array.ravel())
        wanted, got = wanted + _squares(array.ravel()), got + _squares(actual)
    error = math.sqrt(sum(apart.values()) / (wanted or 1.0))
    return GradientError(
        error, scale, max(apart, key=apart.__getitem__), got < _VANISHED**2 * wanted
    )


def _squares(flat: Array) -> float:
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))
