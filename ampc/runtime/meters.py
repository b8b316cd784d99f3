"""A graph that turns gradients of the outputs into what each rounding of a plan does to them.

Each gradient is reduced to a few numbers as soon as it is made, so only the forward pass's tensors
are held.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ampc.autodiff.driver import backpropagate
from ampc.graph.builder import Builder, Tensor
from ampc.graph.control_flow import Read
from ampc.graph.edit import copy_model, fresh_name, prune, value_like
from ampc.graph.opset import raise_opset
from ampc.graph.query import element_type, name_of, op_name, operands, own_values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.seen import Sizes, sizes_seen
from ampc.graph.tensors import (
    FLOAT,
    Array,
    convert_array,
    is_constant,
    largest,
    small_constant,
    smallest_normal,
    step_at_one,
)
from ampc.precision.plan import Plan
from ampc.precision.shares import Cause, only_moves, rounded_constants, rounded_reads
from ampc.runtime.emulate import kernel_of
from ampc.support.errors import AmpcError
from ampc.targets.arithmetic import Formula

_STEP_VARIANCE = 0.54 / 12  # of a rounding, in squared steps at 1, between two powers of two
_SYSTEMATIC = 4.0  # independent errors seldom add up to this many times their variance
_READ_SCALES = ("QuantizeLinear", "DequantizeLinear", "MatMulNBits")  # which have no gradient
_MAY_HAND_ON = ("Mul", "LeakyRelu", "PRelu")  # by a mask's ones, or above zero


class _Reading(NamedTuple):
    """Squared changes of the projected outputs, under different views of one tensor's errors."""

    independent: Tensor
    handed_on: Tensor
    """The part of that in numbers which the tensor's writer left as they were."""
    by_channel: Tensor
    """Equal numbers get equal errors, as in a stretch of silence or a flat part of an image."""
    by_feature: Tensor
    """The same for the last axis, rather than the second."""
    together: Tensor


class _Meter(NamedTuple):
    value: ir.Value
    read: Callable[[Tensor], _Reading]
    """Given the value's gradient."""
    cause: Cause
    cause_if_handed_on: Cause | None = None


class Meters:
    """``model`` has the inputs of the plan's, and for each of ``outputs`` one in ``seeds``."""

    def __init__(self, plan: Plan, outputs: Collection[str]) -> None:
        self.model = model = copy_model(plan.site_graph.model)
        _declare_ranks(model, sizes_seen(plan.site_graph.model))
        plan = plan.for_copy(model)
        self._dtype = plan.site_graph.dtype
        names = list(map(name_of, model.graph.outputs))
        meters = list(self._attach(plan))
        raise_opset(model, plan.site_graph.target.opsets.complete)
        b = Builder(model, prefix="sensitivity")
        roots = {
            name: value
            for name, value in zip(names, model.graph.outputs, strict=True)
            if name in outputs and element_type(value) == FLOAT
        }
        seeds = [(value, b.input("signs", FLOAT, dims_of(value))) for value in roots.values()]
        self.seeds = {name: seed.name for name, (_, seed) in zip(roots, seeds, strict=True)}
        gradients = backpropagate(b, seeds, [meter.value for meter in meters], lambda _: None)
        self._meters = [meter for meter in meters if meter.value in gradients]
        if not self._meters:
            raise AmpcError("no float output depends smoothly on a 16-bit node")
        readings: list[Tensor] = []
        for meter in self._meters:
            gradient, at = gradients[meter.value], Builder(model, prefix="meter")
            readings += meter.read(at.wrap(gradient))
            if made_by := gradient.value.producer():
                model.graph.remove(at.built)
                made_by.append(at.built)
        model.graph.outputs.clear()
        self._result = b.output(b.Concat(*readings, axis=0)).name
        prune(model.graph)

    def readings(self, outputs: Mapping[str, Any]) -> Array:
        """A row for each meter, from a run of ``model``."""
        found = np.asarray(outputs[self._result], np.float64).reshape(len(self._meters), -1)
        if not np.isfinite(found).all():
            raise AmpcError("the gradient is not finite")
        return found

    def variances(self, readings: Array) -> Iterator[tuple[Cause, float]]:
        """From the mean readings of several runs."""
        for meter, row in zip(self._meters, readings.tolist(), strict=True):
            independent, handed_on, by_channel, by_feature, together = row
            size = max(independent, by_channel, by_feature)
            if together > _SYSTEMATIC * size:
                size = together
            if meter.cause_if_handed_on is not None and handed_on:
                part = min(handed_on / independent, 1)
                yield meter.cause_if_handed_on, size * part
                size *= 1 - part
            yield meter.cause, size

    def _attach(self, plan: Plan) -> Iterator[_Meter]:
        """Each read of a computed tensor gets a copy, and so a gradient, to itself."""
        graph = self.model.graph
        for value, cause in list(rounded_constants(plan)):
            is_scale = any(reader.op_type in _READ_SCALES for reader in value.consumers())
            if value.graph is graph and not is_scale and not self._is_exact(value):
                yield _Meter(value, self._of_constant(value), cause)
        reads = [found for found in rounded_reads(plan) if found.read.value().graph is graph]
        writers = [found.read.value().producer() for found in reads]
        taps = [self._tap(found.read.value(), [found.read]) for found in reads]
        for found, writer, tap in zip(reads, writers, taps, strict=True):
            sources = []
            if writer and op_name(writer) in _MAY_HAND_ON and found.handed_on.unless is not None:
                sources = [value for value in operands(writer) if not is_constant(value)]
            yield _Meter(tap, self._of_tensor(tap, sources), found.computed, found.handed_on)
        for site, how in plan.site_graph.arithmetic.items():
            node = site.node
            if how.formula and plan.is_low(site) and node.graph is graph and not only_moves(site):
                result = node.outputs[0]
                tap = self._tap(result, [Read(*use) for use in result.uses()])
                read = self._of_kernel(self._twin(node), how.formula, tap)
                yield _Meter(tap, read, Cause((site.index,)))

    def _tap(self, value: ir.Value, reads: list[Read]) -> ir.Value:
        tap = value_like(value, fresh_name(self.model, f"{value.name}/tap"))
        node = ir.node("Identity", [value], outputs=[tap], name=tap.name)
        if producer := value.producer():
            producer.append(node)
        else:
            self.model.graph[0].prepend(node)
        for read in reads:
            read.redirect(tap)
        return tap

    def _twin(self, node: ir.Node) -> ir.Node:
        """One that nothing reads, since differentiation may replace the node itself."""
        twin = ir.Node(
            node.domain, node.op_type, node.inputs, node.attributes.values(), num_outputs=1
        )
        Builder(self.model, prefix="twin").add(twin)
        twin.outputs[0].type, twin.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
        return twin

    def _is_exact(self, value: ir.Value) -> bool:
        """Such as an exponent of 2, whose gradient is not finite."""
        array = small_constant(value)
        return array is not None and np.array_equal(array, convert_array(array, self._dtype))

    def _within_range(self, x: Tensor) -> Tensor:
        """A mask's infinity has a gradient of zero."""
        return x.builder.Clip(x, -largest(self._dtype), largest(self._dtype))

    def _rounding_error(self, x: Tensor) -> Tensor:
        return x.cast(self._dtype).cast(FLOAT) - x

    def _of_tensor(self, value: ir.Value, sources: list[ir.Value]) -> Callable[[Tensor], _Reading]:
        """By the size of a step, not by this input's luck, unless 16 bits hold the number."""
        least = smallest_normal(self._dtype) if self._dtype == ir.DataType.FLOAT16 else 0.0
        variance = _STEP_VARIANCE * step_at_one(self._dtype) ** 2

        def read(gradient: Tensor) -> _Reading:
            b = gradient.builder
            exact = self._within_range(b.wrap(value))
            error = self._rounding_error(exact)
            size = b.Max(b.Abs(exact), least) * b.Cast(error, to=ir.DataType.BOOL).cast(FLOAT)
            expected = gradient * size
            found = _reading(gradient * error, value, _squares(expected) * variance)
            if not sources:
                return found
            is_handed_on = b.Equal(value, sources[0])
            for source in sources[1:]:
                is_handed_on |= b.Equal(value, source)
            return found._replace(
                handed_on=_squares(expected * is_handed_on.cast(FLOAT)) * variance
            )

        return read

    def _of_constant(self, value: ir.Value) -> Callable[[Tensor], _Reading]:
        def read(gradient: Tensor) -> _Reading:
            exact = self._within_range(gradient.builder.wrap(value))
            moved = gradient * self._rounding_error(exact)
            return _reading(moved, None, _squares(moved))

        return read

    def _of_kernel(
        self, twin: ir.Node, formula: Formula, exact: ir.Value
    ) -> Callable[[Tensor], _Reading]:
        def read(gradient: Tensor) -> _Reading:
            b = gradient.builder
            if twin.graph is None:  # it is spelled in other ops at this opset
                return _Reading(*[b.constant([0.0])] * len(_Reading._fields))
            computed = b.wrap(formula(kernel_of(twin, self._dtype, b)))
            moved = gradient * (self._within_range(computed) - self._within_range(b.wrap(exact)))
            return _reading(moved, exact, _squares(moved))

        return read


def _declare_ranks(model: ir.Model, sizes: Sizes) -> None:
    """Gradient rules need them, and here they only have to hold on the data that showed them."""
    for value in own_values(model.graph):
        if value.shape is None and value.name in sizes.shapes:
            value.shape = ir.Shape([None] * len(sizes.dims(value)))


def _reading(moved: Tensor, like: ir.Value | None, independent: Tensor) -> _Reading:
    """``moved`` is what each entry's error does to the projected outputs. It is shaped ``like``."""
    b = moved.builder
    zero, rank = b.constant([0.0]), len(dims_of(like) or ())
    if rank < 2:
        return _Reading(independent, zero, zero, zero, _squares(b.ReduceSum(moved)))
    features = b.ReduceSum(moved, list(range(rank - 1)))
    by_channel = _squares(b.ReduceSum(moved, [0, *range(2, rank)])) if rank > 2 else zero
    together = _squares(b.ReduceSum(features))
    return _Reading(independent, zero, by_channel, _squares(features), together)


def _squares(x: Tensor) -> Tensor:
    return x.builder.ReduceSumSquare(x.builder.Reshape(x, [-1]))
