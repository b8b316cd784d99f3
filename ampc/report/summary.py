"""What a lowered model is made of, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from ampc.graph.io.save import stored_bytes
from ampc.graph.query import element_type, is_float_cast, name_of, nodes, op_name
from ampc.graph.tensors import FLOAT, FLOATS, dtype_name
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.gradient_check import GradientCheck
from ampc.passes.measurement import Measurement
from ampc.passes.search_record import SearchRecord
from ampc.precision.costs import low_share
from ampc.precision.plan import Decision, Plan
from ampc.precision.ranges import Ranges
from ampc.precision.record import read_record
from ampc.rewrite.attention.rewrites import unfused
from ampc.targets import find_target
from ampc.targets.releases import runtime_needed

_NOT_FLOAT = "other"
_NAMES = {dtype: dtype_name(dtype) for dtype in FLOATS}
_UNPLANNED = Decision(False, "unplanned", "ampc's planner did not decide this node")
_UPDATE = Decision(False, "training", "it is part of the update")


class NodeRow(NamedTuple):
    name: str
    op: str
    precision: str
    """``float16``, ``bfloat16``, ``float32``, ``float64``, or ``other`` if it touches no float."""
    cause: str
    detail: str
    result: str


@dataclass(frozen=True)
class Report:
    """``str(report)`` is the summary that the command line prints."""

    dtype: str
    level: str
    target: str
    ops: dict[str, dict[str, int]]
    """Calls per op type and precision."""
    casts: int
    """Casts between float types."""
    low_share: float | None
    """The share of matrix and convolution work in 16 bits. None if there is no such work."""
    weight_bytes: int
    original_weight_bytes: int
    fp32_causes: dict[str, int]
    unknown_ops: dict[str, int]
    check: Measurement | None
    headroom: float | None
    warnings: list[str]
    notes: list[str]
    timings: list[tuple[str, float]]
    nodes: list[NodeRow] = field(repr=False)
    is_step: bool = False
    outdated_by: str | None = None
    """The pass that changed the model after its error was measured. ``check`` is then None."""
    cost: float | None = None
    """An estimate of a run's cost on a GPU, over that of the model that was given."""
    needs: str = ""
    """The oldest ONNX Runtime that reads the model."""
    gradient: GradientCheck | None = None
    """A step's gradient against O0's. None at O0, and if the model was not to be run."""
    search: SearchRecord | None = None
    """None if the first plan was good enough."""
    unfused: dict[str, str] = field(default_factory=dict)
    """Why each Softmax is no part of a fused attention, by its name."""

    @property
    def error(self) -> float | None:
        """The error of the output that is worst for its tolerance. None if it is not known."""
        return self.check.error if self.check else None

    @property
    def passed(self) -> bool:
        """False only if a measured error exceeds its tolerance, or a step's was not met."""
        return all(check.passed for check in (self.check, self.gradient) if check)

    def to_dict(self, with_nodes: bool = False) -> dict[str, Any]:
        table = {name: item for name, item in vars(self).items() if name != "nodes"}
        table["check"] = self.check and measurement_table(self.check)
        table["gradient"] = self.gradient and asdict(self.gradient)
        table["search"] = self.search and asdict(self.search)
        table["timings"] = [{"pass": name, "seconds": seconds} for name, seconds in self.timings]
        table |= {"error": self.error, "passed": self.passed}
        return table | ({"nodes": [row._asdict() for row in self.nodes]} if with_nodes else {})

    def __str__(self) -> str:
        from ampc.report.text import summary_lines

        return "\n".join(summary_lines(self))


def measurement_table(check: Measurement) -> dict[str, Any]:
    derived = {"error": check.error, "passed": check.passed, "emulated": check.device == "cpu"}
    validation = check.validation and measurement_table(check.validation)
    return asdict(check) | derived | {"validation": validation, "doubt": check.doubt}


def plan_of(context: Context) -> Plan | None:
    """The plan for the model as it is, or else the one that made it so."""
    lowering = context.find(facts.LOWERING)
    return context.find(facts.PLAN) or (lowering.plan if lowering else None)


def ranges_of(context: Context) -> Ranges | None:
    """The ranges of the model as it is, or else those that it was lowered by."""
    lowering = context.find(facts.LOWERING)
    return context.find(facts.RANGES) or (lowering.ranges if lowering else None)


def summarize(context: Context) -> Report:
    model, settings = context.model, context.settings
    members = [node for node in nodes(model.graph) if op_name(node) != "Constant"]
    rows = _rows(context, members)
    ops: dict[str, dict[str, int]] = {}
    for (op, precision), count in sorted(Counter((r.op, r.precision) for r in rows).items()):
        ops.setdefault(op, {})[precision] = count
    ranges, size = ranges_of(context), stored_bytes(model)
    kept = [row for row in rows if row.precision == "float32" and row.cause]
    return Report(
        dtype=settings.dtype,
        level=settings.level,
        target=settings.target,
        ops=ops,
        casts=sum(node.op_type == "Cast" and is_float_cast(node) for node in members),
        low_share=low_share(model, find_target(settings.target)),
        weight_bytes=size,
        original_weight_bytes=context.facts.get(facts.ORIGINAL_SIZE, size),
        fp32_causes=dict(Counter(row.cause for row in kept).most_common()),
        unknown_ops=dict(Counter(row.op for row in rows if row.cause == "unknown")),
        check=context.find(facts.MEASUREMENT),
        headroom=ranges.headroom if ranges else None,
        warnings=list(context.warnings),
        notes=list(context.notes),
        timings=list(context.timings),
        nodes=rows,
        is_step=context.holds(facts.UPDATE),
        gradient=context.find(facts.GRADIENT_CHECK),
        search=context.find(facts.SEARCH),
        cost=context.find(facts.COST),
        needs=runtime_needed(model, settings.target),
        unfused=unfused(model) | (record.unfused if (record := read_record(model)) else {}),
        outdated_by=context.expired.get(facts.MEASUREMENT),
    )


def _rows(context: Context, members: list[ir.Node]) -> list[NodeRow]:
    plan, record = plan_of(context), read_record(context.model)
    kept = record.kept if record else {}
    unplanned = _UPDATE if record and "ampc.step" in context.model.metadata_props else _UNPLANNED
    planned: dict[ir.Node, Decision] = {}
    for site, decision in zip(plan.site_graph.sites, plan.decisions, strict=True) if plan else ():
        planned.setdefault(site.node, decision)
    rows = []
    for node in members:
        dtype, result = _precision(node), name_of(node.outputs[0]) if node.outputs else ""
        found = planned.get(node)
        if found is None and dtype == FLOAT and node.op_type not in ("Cast", "Shape", "Size"):
            found = next((kept[v.name] for v in node.outputs if v.name in kept), unplanned)
        precision = _NAMES[dtype] if dtype else _NOT_FLOAT
        cause, detail = found[1:] if found else ("", "")
        rows.append(NodeRow(name_of(node), op_name(node), precision, cause, detail, result))
    return rows


def _precision(node: ir.Node) -> ir.DataType | None:
    """The type of a node's first float result, or failing that of its first float operand."""
    for value in (*node.outputs, *node.inputs):
        if (dtype := element_type(value)) in FLOATS:
            return dtype
    return None
