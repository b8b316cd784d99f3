"""Where, along the graph, one model parts from another."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.query import ancestors, name_of, nodes, results
from ampc.runtime.compare import relative_error
from ampc.runtime.devices import Device
from ampc.runtime.runner import Feeds
from ampc.runtime.trace import Tracer, first_non_finite

_MASKED, _MASKED_IN_16_BITS = -1e8, -5e3


@dataclass(frozen=True)
class Divergence:
    candidate: ir.Model
    errors: dict[str, float]
    """Relative L2 on a sample of each main-graph tensor that both models have under one name."""
    first_overflow: ir.Node | None

    def first_above(self, tolerance: float, outputs: Collection[str]) -> ir.Node | None:
        """Among the nodes that these outputs depend on."""
        graph = self.candidate.graph
        behind = ancestors(value for value in graph.outputs if value.name in outputs)
        for node in filter(behind.__contains__, nodes(graph)):
            if any(self.errors.get(name_of(value), 0) > tolerance for value in results(node)):
                return node
        return None


def trace_divergence(
    reference: ir.Model,
    candidate: ir.Model,
    feeds: Feeds,
    device: Device,
    only: Collection[str] | None = None,
) -> Divergence:
    expected = Tracer(reference, device.for_reference(), sampling=True, only=only).run(feeds)
    actual = Tracer(candidate, device, sampling=True, only=only).run(feeds)
    errors = {}
    for name, got in actual.samples.items():
        wanted = expected.samples.get(name)
        if wanted is not None and wanted.shape == got.shape:
            # A mask may hold another huge negative number and still mean the same.
            kept = ~((wanted <= _MASKED) & (got <= _MASKED_IN_16_BITS))
            errors[name] = relative_error(wanted[kept], got[kept])
    overflow = first_non_finite(candidate, actual.non_finite - expected.non_finite)
    return Divergence(candidate, errors, overflow)
