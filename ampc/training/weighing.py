"""What a loss is a mean over, which is a batch's weight among micro-batches and ranks.

The weighted mean of the parts' losses is the joined batch's only if the loss is a mean of terms
that each belong to one row. Where it is not, the reason is kept, for the Trainer to say.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ampc.autodiff.driver import dependents
from ampc.graph import ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import (
    ancestors,
    attribute,
    describe,
    op_name,
    operand,
    operands,
    produced_by,
    reads,
)
from ampc.graph.shapes.dims import Dim, dims_of, product, static_dims
from ampc.graph.shapes.reductions import reduced_axes
from ampc.graph.shapes.size import Size
from ampc.graph.tensors import FLOAT, INT64, scalar_constant
from ampc.training import losses

_KEEPS_NUMBERS = ops.VIEWS | {"Cast"}


@dataclass(frozen=True)
class _Count:
    key: Hashable
    """Equal for counts that are in proportion in every batch."""
    build: Callable[[], Tensor] | None = None
    """None for the batch's rows, which the Trainer counts."""


_ROWS = _Count("rows")


class Weighing:
    def __init__(self, b: Builder, parameters: Collection[ir.Value]) -> None:
        self._b = b
        self._data = [v for v in b.graph.inputs if v.const_value is None and dims_of(v) != ()]
        self._trained = dependents(b.graph, parameters)
        self._of_batch = set(self._data)
        for node in b.graph:
            if not self._of_batch.isdisjoint(reads(node)):
                self._of_batch.update(node.outputs)
        self._rows: Dim = next((dims[0] for v in self._data if (dims := dims_of(v))), None)

    def own_loss(self, loss: ir.Value) -> tuple[Tensor | None, str | None]:
        """The count that a graph's own loss divides by, and why its batch cannot be split."""
        found = [self._count(*term) for term in self._terms(loss)]
        counts = {count.key: count for count in found if isinstance(count, _Count)}
        reasons = [reason for reason in found if isinstance(reason, str)]
        if len(counts) > 1:
            reasons.append("it adds up means over different counts, and parts weigh by only one")
        build = next((count.build for count in counts.values() if count.build), None)
        return None if build is None else build(), next(iter(reasons), None)

    def elements(self, value: ir.Value) -> Tensor | None:
        """The count of a mean over ``value``, unless the batch's rows stand for it."""
        build = self._elements(value).build
        return None if build is None else build()

    def mixing(self, loss: ir.Value) -> str | None:
        """Why a row's part of the loss depends on the other rows, if that can be seen."""
        upstream = ancestors([loss])
        members = [node for node in self._b.graph if node in upstream]
        pooled = dependents(self._b.graph, (n.outputs[0] for n in members if self._pools_rows(n)))
        for node in members:
            op, result = op_name(node), node.outputs[0]
            axes = self._batch_axes(result)
            if op == "BatchNormalization" and attribute(node, "training_mode"):
                return f"the {describe(node)} takes its statistics from each part alone"
            if op in ops.LAYERS and len(axes) > 1 and result in self._trained:
                return f"the {describe(node)} pairs each row with the others"
            if op in ("Softmax", "LogSoftmax") and axes:
                if attribute(node, "axis", -1) % len(dims_of(result) or ()) in axes:
                    return f"the {describe(node)} runs across the rows"
            elif axes and result in pooled:
                return f"the {describe(node)} reads a statistic of the whole batch"
        return None

    def _batch_axes(self, value: ir.Value) -> list[int]:
        names = _symbols(self._rows)
        return [axis for axis, dim in enumerate(dims_of(value) or ()) if names & _symbols(dim)]

    def _pools_rows(self, node: ir.Node) -> bool:
        if not op_name(node).startswith("Reduce") or (x := operands(node)[0]) not in self._trained:
            return False
        dims = dims_of(x) or ()
        return any(dims[axis] == self._rows != 1 for axis in reduced_axes(node) or ())

    def _terms(self, value: ir.Value, is_scaled: bool = False) -> Iterator[tuple[ir.Value, bool]]:
        """The parts of a weighted sum that depend on the batch, and whether each has a factor."""
        node = value.producer()
        if node is None or value not in self._of_batch:
            return
        op, varying = op_name(node), [v for v in operands(node) if v in self._of_batch]
        if op in ("Add", "Sub", "Sum", "Mean", "Concat"):
            for part in varying:
                yield from self._terms(part, is_scaled)
        elif op in _KEEPS_NUMBERS or op == "Neg" or self._sums_totals(node):
            yield from self._terms(operands(node)[0], is_scaled)
        elif (op == "Mul" and len(varying) == 1) or (op == "Div" and node.inputs[1] not in varying):
            yield from self._terms(varying[0], True)
        else:
            yield value, is_scaled

    def _sums_totals(self, node: ir.Node) -> bool:
        """Whether a reduction comes after the one over the batch."""
        if op_name(node) not in ("ReduceSum", "ReduceMean"):
            return False
        dims = static_dims(node.inputs[0])
        return dims is not None and (type(self._rows) is Size or product(dims) == 1)

    def _count(self, term: ir.Value, is_scaled: bool) -> _Count | str:
        node = term.producer()
        assert node is not None
        op, first = op_name(node), operands(node)[0]
        reduction = attribute(node, "reduction", "mean") if op in losses.CLASS_LOSSES else None
        if reduction == "mean":
            return self._labels(node)
        if op == "ReduceMean":
            return self._elements(first)
        if self._rows == 1 and static_dims(first) is not None and op not in ("Div", "Mul"):
            return _ROWS
        if op == "ReduceSum" or reduction == "sum":
            if is_scaled and static_dims(first) is not None:  # a mean, with its count folded
                return _ROWS
            return "it is a sum over the batch, and the parts' losses are averaged"
        total, divisor = _as_quotient(node)
        if divisor is not None and divisor not in self._trained and _is_single(divisor):
            return self._divisor(total, divisor)
        if self._rows == 1:
            return _ROWS
        return f"the {describe(node)} makes it something other than a mean over the rows"

    def _divisor(self, total: ir.Value, divisor: ir.Value) -> _Count:
        b, source = self._b, _source(divisor)
        floor = produced_by(source, "Max", "Clip")  # keeps a batch with no label from giving NaN
        if floor and operand(floor, 2) is None:
            counts = [value for value in operands(floor) if value in self._of_batch]
            divisor = counts[0] if len(counts) == 1 else divisor
        mean = produced_by(_source(total), "ReduceMean")

        def build() -> Tensor:
            count = b.wrap(divisor).cast(FLOAT)
            count = count if dims_of(divisor) == () else b.Reshape(count, [])
            return count * b.Size(mean.inputs[0]).cast(FLOAT) if mean else count

        summed = produced_by(_source(divisor), "ReduceSum")
        return _Count(_source(operands(summed)[0] if summed else divisor), build)

    def _labels(self, node: ir.Node) -> _Count:
        b, labels, weights = self._b, operands(node)[1], operand(node, 2)
        ignored = attribute(node, "ignore_index")
        if ignored is None and weights is None:
            return self._elements(labels)

        def build() -> Tensor:
            by_class = None if weights is None else b.wrap(weights).cast(FLOAT)
            _, _, shares = losses.counted(b, b.wrap(labels).cast(INT64), ignored, by_class)
            return b.ReduceSum(shares, keepdims=0)

        return _Count((_source(labels), ignored, weights), build)

    def _elements(self, value: ir.Value) -> _Count:
        dims = dims_of(value)
        size = None if dims is None else product(dims)
        leading = [_symbols(dims[0]) for v in self._data if (dims := dims_of(v))]
        if isinstance(size, int) or (size is not None and _symbols(size) in leading):
            return _ROWS
        key = value if size is None else _symbols(size)
        return _Count(key, lambda: self._b.Size(value).cast(FLOAT))


def _symbols(dim: Dim) -> frozenset[str]:
    return frozenset(dim.symbols()) if type(dim) is Size else frozenset()


def _is_single(value: ir.Value) -> bool:
    return all(dim == 1 for dim in dims_of(value) or ())


def _source(value: ir.Value) -> ir.Value:
    while node := produced_by(value, *_KEEPS_NUMBERS):
        value = operands(node)[0]
    return value


def _as_quotient(node: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    """``total`` and ``count`` of ``total / count`` or ``total * (1 / count)``."""
    given = operands(node)
    if op_name(node) == "Div":
        return given[0], given[1]
    for total, factor in (given, given[::-1]) if op_name(node) == "Mul" else ():
        if inverse := produced_by(factor, "Reciprocal"):
            return total, inverse.inputs[0]
        inverse = produced_by(factor, "Div")
        if inverse and scalar_constant(inverse.inputs[0]) is not None:
            return total, inverse.inputs[1]
    return given[0], None
