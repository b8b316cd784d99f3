"""The HTML report of a conversion, or of a compiled step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.io.load import SOURCES
from ampc.graph.query import is_float_cast, name_of, nodes, operand, results
from ampc.graph.tensors import LOW_TYPES, largest
from ampc.passes.measurement import Measurement
from ampc.precision.ranges import Ranges
from ampc.report.coverage_text import covered, probed
from ampc.report.islands import fp32_islands
from ampc.report.page import number, page, remarks, section, text, tile
from ampc.report.summary import NodeRow, Report
from ampc.report.terminal import printable
from ampc.report.text import error_text, size_text, spread_text
from ampc.runtime.compare import worst_first
from ampc.support.errors import listing

_ZOOM = "A point on the edge lies beyond the axis. Drag to zoom; click a point to find its node."
_ABOUT_SHARES = (
    "Each node's estimated share of the squared error, before the search returned any to fp32. "
    "The colors are the precisions that it settled on."
)
_MOST_NAMED = 4


@dataclass(frozen=True)
class ErrorGrowth:
    """Each traced tensor's error against the original model, on one batch."""

    errors: Mapping[str, float]
    stride: int
    """One result in this many was traced."""
    first_overflow: str | None
    synthetic: bool
    method: str


def conversion_page(
    model: ir.Model, report: Report, ranges: Ranges | None, growth: ErrorGrowth | str | None
) -> str:
    """``growth`` may be the reason why none was measured. A step has none."""
    is_step = report.is_step
    errors = growth.errors if isinstance(growth, ErrorGrowth) else {}
    by_names = {
        (name_of(node), name_of(node.outputs[0]) if node.outputs else ""): node
        for node in nodes(model.graph)
    }
    members = [by_names[row.name, row.result] for row in report.nodes]
    rows = report.nodes
    islands = fp32_islands({members[i]: i for i, row in enumerate(rows) if _is_kept(row)})
    island_of = {position: n for n, island in enumerate(islands, 1) for position in island}
    shares = report.search.shares if report.search else {}
    low = LOW_TYPES[report.dtype]
    data = {
        "largest": largest(low),
        "smallestNormal": float(low.tiny),
        "headroom": report.headroom,
        "tolerance": report.check and report.check.tolerance,
        "nodes": {
            **{key: [printable(getattr(row, key)) for row in rows] for key in NodeRow._fields},
            "peak": [number(_peak(ranges, node)) for node in members],
            "error": [number(_worst(errors, node), 3) for node in members],
            "share": [number(shares.get(row.name), 3) for row in rows],
            "island": [island_of.get(position) for position in range(len(rows))],
        },
        "islands": [_island([rows[position] for position in island]) for island in islands],
    }
    about_islands = (
        "Groups of fp32 nodes that feed one another, largest first. Click one to list its nodes."
        if islands
        else "No node was kept in fp32."
    )
    parts = [
        remarks(report.warnings, "warning"),
        remarks(report.notes),
        section("ranges", "Range along the graph", _about_ranges(ranges, report.dtype, is_step)),
        section("errors", "Growth of error", _about_growth(growth)),
        section("shares", "Where the error comes from", _ABOUT_SHARES) if shares else "",
        _outputs(report.check) if report.check else "",
        section("islands", "fp32 islands", about_islands),
        section("nodes", "Nodes", "In running order, without constants. Click a heading to sort."),
    ]
    done = "Training step in" if is_step else "Converted to"
    subtitle = f"{done} {report.dtype} at {report.level}, for the target {report.target}"
    subtitle += "" if is_step else f". It needs {report.needs}"
    tiles = _tiles(report, len(islands), is_step)
    return page(_title(model), subtitle, tiles, parts, "conversion.js", data)


def _is_kept(row: NodeRow) -> bool:
    """The casts that were inserted have no cause: they are the islands' shores."""
    return row.precision == "float32" and bool(row.cause)


def _title(model: ir.Model) -> str:
    files = (Path(source) for source in model.meta.get(SOURCES, ()))
    named = (file.name for file in files if file.suffix.lower() == ".onnx")
    return next(named, model.graph.name or "model")


def _peak(ranges: Ranges | None, node: ir.Node) -> float | None:
    """A mask that was rewritten no longer holds the huge number that calibration saw."""
    if ranges is None or node.meta.get(marks.FILLS_MASK):
        return None
    source = operand(node, 0)
    if source is not None and is_float_cast(node) and source.producer() is None:
        return ranges.peaks.get(name_of(source))  # an input has no row but that of its cast
    return _worst(ranges.peaks, node)


def _worst(measured: Mapping[str, float], node: ir.Node) -> float | None:
    """The largest figure of a node's results. An inserted cast may have taken a result's name."""
    own = results(node)
    casts = (user for value in own for user in value.consumers() if is_float_cast(user))
    for candidates in (own, [user.outputs[0] for user in casts]):
        if found := [measured[name] for name in map(name_of, candidates) if name in measured]:
            return max(found, key=lambda figure: math.inf if math.isnan(figure) else figure)
    return None


def _island(rows: list[NodeRow]) -> dict[str, Any]:
    ops = Counter(row.op for row in rows).most_common()
    named = [f"{op} ({count})" if count > 1 else op for op, count in ops[:_MOST_NAMED]]
    more = f" and {len(ops) - _MOST_NAMED} more" if len(ops) > _MOST_NAMED else ""
    details = {row.cause: row.detail for row in reversed(rows)}
    # Placement only follows what something else pinned, so it is the least telling reason.
    causes = sorted(Counter(row.cause for row in rows).items(), key=lambda c: c[0] == "placement")
    return {
        "size": len(rows),
        "first": printable(rows[0].name),
        "ops": printable(", ".join(named) + more),
        "reasons": [[printable(cause), n, printable(details[cause])] for cause, n in causes],
    }


def _inputs(batches: int, synthetic: bool) -> str:
    source = "synthetic inputs" if synthetic else "your data"
    return f"{batches} batch{'es' * (batches != 1)} of {source}"


def _about_ranges(ranges: Ranges | None, dtype: str, is_step: bool) -> str:
    if ranges is None:
        return "No ranges were measured: the model was not run."
    which = "forward result" if is_step else "result"
    return (
        f"The largest finite magnitude of each {which} in the original model, on "
        f"{_inputs(ranges.batches, ranges.synthetic)}, against the limits of {dtype}. {_ZOOM}"
    )


def _about_growth(growth: ErrorGrowth | str | None) -> str:
    if growth is None:
        return "Not measured for a training step. 'ampc train --report' shows how it trains."
    if isinstance(growth, str):
        return f"No error was measured: {growth}."
    inputs = "synthetic inputs" if growth.synthetic else "your data"
    stride, overflow = growth.stride, growth.first_overflow
    which = f"one main-graph result in {stride}" if stride > 1 else "each main-graph result"
    first = f" The first of them to overflow is that of {overflow!r}." if overflow else ""
    return (
        f"Relative L2 error of a sample of {which} against the original model, on "
        f"the first batch of {inputs}, {growth.method}.{first}"
    )


def _outputs(check: Measurement, is_validation: bool = False) -> str:
    rows = ""
    for found in worst_first(check.outputs):
        agreement = "" if found.top1_agreement is None else f"{found.top1_agreement:.1%}"
        rows += (
            f'<tr><td class="name">{text(found.name)}</td>'
            f'<td class="number{" bad" * (not found.passed)}">{text(error_text(found))}</td>'
            f'<td class="number">{found.tolerance:g}</td>'
            f'<td class="number">{spread_text(found)}</td>'
            f'<td class="number">{agreement}</td></tr>'
        )
    figures = ("error", "tolerance", "over batches", "top-1 agreement")
    head = "<th>output</th>" + "".join(f'<th class="number">{name}</th>' for name in figures)
    about = f"The worst error on {_inputs(check.batches, check.synthetic)}, {check.method}."
    about += f" It covers {covered(check.coverage)}."
    if probes := probed(check.coverage):
        about += f" In range too: {probes}."
    if is_validation:
        about += " Nothing was tuned to these."
    elif check.doubt:
        about += f" One batch is thin evidence: {check.doubt}."
    if check.ignored:
        about += f" Not compared: {listing(check.ignored)}."
    return section(
        *(("validation", "Validation") if is_validation else ("outputs", "Outputs")),
        about,
        f'<div class="scroll short"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>",
    ) + (_outputs(check.validation, is_validation=True) if check.validation else "")


def _tiles(report: Report, islands: int, is_step: bool) -> Iterator[str]:
    if (gradient := report.gradient) is not None and gradient.error is not None:
        about = f"against O0 on {gradient.inputs}, {gradient.method}"
        yield tile("Gradient error", f"{gradient.error:.2g}", about, "bad" * (not gradient.passed))
    if (check := report.check) is not None:
        limit = check.worst.tolerance or check.tolerance
        verdict = f"{'within' if check.passed else 'above'} the tolerance of {limit:g}"
        yield tile("Error", f"{check.error:.2g}", verdict, "good" if check.passed else "bad")
        inputs = "Synthetic inputs" if check.synthetic else "Your data"
        yield tile("Checked on", inputs, check.method, "warning" * check.synthetic)
    elif not is_step:
        late = report.outdated_by
        why = f"{late!r} changed the model after 'measure'" if late else "no output was compared"
        yield tile("Error", "Unchecked", why, "warning")
    if not is_step:
        before = report.original_weight_bytes
        ratio = f"{report.weight_bytes / before:.2f} of {size_text(before)}" if before else ""
        yield tile("Weights", size_text(report.weight_bytes), ratio)
    if report.low_share is not None:
        yield tile("In 16 bits", f"{report.low_share:.1%}", "of MatMul and Conv work")
    if report.cost is not None:
        yield tile("Cost", f"{report.cost:.2f}", "of the input's, estimated and not timed")
    kept = f"of {len(report.nodes):,}, in {islands:,} island{'s' * (islands != 1)}"
    yield tile("fp32 nodes", f"{sum(map(_is_kept, report.nodes)):,}", kept)
    yield tile("Casts", f"{report.casts:,}", "between float types")
