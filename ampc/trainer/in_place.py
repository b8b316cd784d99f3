"""Updating a large state where it lies, so that it needs no second copy.

The step is run in two parts. The first goes as far as the verdict on the gradients, and writes over
nothing. The second, which a skipped step leaves out, applies them.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import ancestors, name_of, op_name, operands, reads, values_by_name
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import BOOL, FLOAT
from ampc.runtime.devices import Device
from ampc.step.step import Step
from ampc.trainer import step_graphs

SMALL_STATE = 2**22
"""Up to this many bytes, a second copy costs less than a second run."""

_ALIASING = ops.VIEWS | {"Cast"}  # a runtime may drop a Cast
_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Div", "Where", "Sign", "Neg"})


@dataclass(frozen=True)
class InPlace:
    applied: tuple[str, ...]
    """The state inputs that the second part advances."""
    overwritten: frozenset[str]
    """Those of them that it can write over."""
    scalars: dict[str, ir.Value]
    """What it takes from the first part beside the exchange, such as the gradient's norm."""
    inputs: frozenset[str]
    """All that the update reads, in either part."""

    @classmethod
    def of(cls, step: Step, device: Device) -> InPlace | None:
        """None if the state is small, or cannot be written over."""
        manifest, kept = step.manifest, step_graphs.kept_on_overflow(step.manifest)
        if sum(step.state[name].nbytes for name in kept) <= SMALL_STATE:
            return None
        named = values_by_name(step.model.graph)
        exchange = [static_dims(named[name]) for name in manifest.exchange.tensors]
        if not exchange or None in exchange:
            return None
        graph = step_graphs.update_half(step).graph
        named = values_by_name(graph)
        applied = {name: named[then] for name, then in manifest.state.items() if name in kept}
        first = ancestors(set(graph.outputs) - set(applied.values()))
        results = {manifest.found_inf, manifest.grad_norm, *manifest.state.values()}

        def is_handed_over(value: ir.Value) -> bool:
            is_scalar = static_dims(value) == () and value.dtype in (FLOAT, BOOL)
            return is_scalar and value.producer() in first and value.name not in results

        second = ancestors(applied.values(), is_handed_over)
        read = [value for node in graph if node in second for value in reads(node)]
        overwritten = frozenset(
            name
            for name, then in applied.items()
            if step.state[name].size > 1
            and _may_write_over(named.get(name), then, second, device.name != "webgpu")
        )
        scalars = {name_of(value): value for value in read if is_handed_over(value)}
        inputs = frozenset(map(name_of, graph.inputs))
        return cls(tuple(applied), overwritten, scalars, inputs) if overwritten else None

    def first_part(self, step: Step) -> ir.Model:
        """From a batch to the loss, the exchange and all that ``verdict_part`` gives."""
        outputs = [step.manifest.loss, *step.manifest.exchange.tensors, *self._early(step)]
        return step_graphs.with_verdict(step.cut(outputs), step.manifest)

    def verdict_part(self, step: Step) -> ir.Model:
        """From the exchange to the verdict, ``scalars`` and the scaler's next state."""
        model = step.cut(self._early(step), step.manifest.exchange.tensors)
        return step_graphs.with_verdict(model, step.manifest)

    def second_part(self, step: Step) -> ir.Model:
        outputs = [step.manifest.state[name] for name in self.applied]
        update = dataclasses.replace(step, model=step_graphs.update_half(step))
        model = update.cut(outputs, self.scalars)
        _compute_when_needed(model.graph)
        return model

    def _early(self, step: Step) -> list[str]:
        manifest = step.manifest
        rest = [then for name, then in manifest.state.items() if name not in self.applied]
        return [*filter(None, (manifest.found_inf, manifest.grad_norm)), *rest, *self.scalars]


def _compute_when_needed(graph: ir.Graph) -> None:
    """Reorder the nodes depth first, so that few temporaries of a bucket's size are held."""
    position = {node: index for index, node in enumerate(graph)}
    pending = [node for node in reversed(graph) if any(v.is_graph_output() for v in node.outputs)]
    placed: dict[ir.Node, None] = {}
    while pending:
        sources = (value.producer() for value in reads(pending[-1]))
        if missing := [node for node in sources if node is not None and node not in placed]:
            pending += sorted(missing, key=position.__getitem__)
        else:
            placed[pending.pop()] = None
    graph.extend(placed)


def _may_write_over(
    now: ir.Value | None, then: ir.Value, running: set[ir.Node], may_read_own_result: bool
) -> bool:
    """Whether all that reads ``now`` has finished when ``then`` is written, in any order of nodes.

    The writer may read it too, an element at a time. A WebGPU shader may not.
    """
    writer = then.producer()
    if writer is None or op_name(writer) not in _ELEMENTWISE | _ALIASING:
        return False
    earlier, pending = ancestors(operands(writer)), [now] if now is not None else []
    while pending:
        for reader in pending.pop().consumers():
            if reader not in running and reader.graph is writer.graph:
                continue
            if reader is writer:
                is_safe = may_read_own_result and op_name(writer) in _ELEMENTWISE
            else:  # a runtime may fuse any other kind into the writer
                is_safe = reader in earlier and op_name(reader) in _ELEMENTWISE | _ALIASING
            if not is_safe:
                return False
            if op_name(reader) in _ALIASING:
                pending += reader.outputs
    return True
