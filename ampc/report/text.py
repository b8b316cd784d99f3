"""Reports for a terminal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ampc.passes.gradient_check import GradientCheck
from ampc.passes.measurement import Measurement
from ampc.passes.search_record import SearchRecord
from ampc.report.coverage_text import covered, probed
from ampc.report.terminal import say, show_table, show_warnings
from ampc.runtime.compare import OutputError, worst_first
from ampc.support.errors import listing

if TYPE_CHECKING:
    from ampc.report.summary import NodeRow, Report

_PRECISIONS = ("float16", "bfloat16", "float32", "float64", "other")
_MOST_OUTPUTS = 8
_SHARES_IN_SUMMARY = 3
_SHARES_IN_TABLE = 20
_LEAST_SHARE = 0.001


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def check_lines(check: Measurement) -> Iterator[str]:
    yield f"error     {_against_tolerance(replace(check, validation=None))}"
    inputs = "synthetic inputs" if check.synthetic else "your data"
    yield f"checked   on {inputs} ({_batches(check)}), {check.method}"
    yield f"covered   {covered(check.coverage)}"
    if probes := probed(check.coverage):
        yield f"in range  {probes}"
    if (held_out := check.validation) is not None:
        figure = f"{_against_tolerance(held_out)}, in {held_out.worst.name}"
        yield f"validated {figure}, on {_batches(held_out)} that nothing was tuned to"
    if check.doubt:
        yield f"evidence  one batch is thin evidence: {check.doubt}; give more, or --validate"
    if check.ignored:
        yield f"ignored   {listing(check.ignored)}"


def _against_tolerance(check: Measurement) -> str:
    worst = check.worst
    limit = worst.tolerance or check.tolerance
    return f"{worst.error:.2g}, {'within' if check.passed else 'ABOVE'} the tolerance of {limit:g}"


def _batches(check: Measurement | GradientCheck) -> str:
    return f"{check.batches} batch{'es' * (check.batches != 1)}"


def error_text(found: OutputError) -> str:
    if found.problem:
        return found.problem
    if found.scale == "mismatch":
        return f"{found.error:.2g} of its values differ" if found.error else "equal"
    return f"{found.error:.2g}" + " in logarithms, being near zero" * (found.scale == "probability")


def spread_text(found: OutputError) -> str:
    return "least {:.2g}, median {:.2g}".format(*found.spread) if found.spread else ""


def _output_lines(check: Measurement) -> Iterator[str]:
    outputs = worst_first(check.outputs)
    for found in outputs[:_MOST_OUTPUTS]:
        is_own = found.tolerance not in (0, check.tolerance)
        extras = [f"tolerance {found.tolerance:g}" * is_own, spread_text(found)]
        details = f" ({'; '.join(filter(None, extras))})" * any(extras)
        if len(outputs) > 1 or found.problem or found.scale != "relative" or details:
            yield f"            {found.name}: {error_text(found)}{details}"
    if len(outputs) > _MOST_OUTPUTS:
        yield f"            and {len(outputs) - _MOST_OUTPUTS} more, none of them worse"


def _gradient_lines(check: GradientCheck) -> Iterator[str]:
    if check.error is None:
        yield f"gradient  unchecked: {check.method}"
        return
    figure = f"{'about ' * check.estimated}{check.error:.2g} against O0"
    if check.tolerance is not None:
        figure += f", {'within' if check.passed else 'ABOVE'} the tolerance of {check.tolerance:g}"
    yield f"gradient  error {figure}" + f"; most of it in {check.parameter}" * (check.error > 0)
    scale = f"at a loss scale of {check.loss_scale:g}"
    yield f"checked   on {check.inputs} ({_batches(check)}) {scale}, {check.method}"


def share_text(share: float) -> str:
    return f"{share:.1%}" if share >= _LEAST_SHARE else f"under {_LEAST_SHARE:.1%}"


def _search_lines(search: SearchRecord) -> Iterator[str]:
    counts = [(search.trials, "trial"), (search.gradients, "gradient")][
        : 1 + bool(search.gradients)
    ]
    effort = " and ".join(f"{count} {word}{'s' * (count != 1)}" for count, word in counts)
    if search.cut_short:
        effort += ", stopped by --max-trials"
    if search.no_gradient:
        effort += f"; by halving, since {search.no_gradient}"
    yield f"search    {effort}"
    if largest := list(search.shares.items())[:_SHARES_IN_SUMMARY]:
        named = ", ".join(f"{share_text(share)} from {name}" for name, share in largest)
        yield f"shares    of the error before it: {named}"


def summary_lines(report: Report) -> Iterator[str]:
    yield f"precision {report.dtype} at {report.level}, for {report.target}"
    if report.check is not None:
        headline, *others = check_lines(report.check)
        yield from (headline, *_output_lines(report.check), *others)
    elif report.outdated_by:
        yield f"error     unchecked: {report.outdated_by!r} changed the model after 'measure'"
    elif not report.is_step:
        yield "error     unchecked: the model was not run"
    if report.gradient is not None:
        yield from _gradient_lines(report.gradient)
    if report.search is not None:
        yield from _search_lines(report.search)
    if report.headroom is not None:
        yield f"headroom  tensors within a factor of {report.headroom:g} of overflow stay fp32"
    if not report.is_step:
        before = report.original_weight_bytes
        ratio = f" ({report.weight_bytes / before:.2f} of {size_text(before)})" if before else ""
        yield f"size      {size_text(report.weight_bytes)} of weights{ratio}"
    if report.low_share is not None:
        yield f"16 bits   {report.low_share:.1%} of MatMul and Conv work"
    yield f"casts     {report.casts}"
    if report.cost is not None:
        yield f"cost      {report.cost:.2f} of the input's on a GPU, estimated and not timed"
    if not report.is_step:
        yield f"needs     {report.needs}"
    examples: dict[str, NodeRow] = {}
    for row in report.nodes:
        if row.precision == "float32":
            examples.setdefault(row.cause, row)
    for number, (cause, count) in enumerate(report.fp32_causes.items()):
        row = examples[cause]
        label = "fp32" if number == 0 else ""
        yield f"{label:<10}{count} for {cause}, such as {row.name}: {row.detail}"
    if report.unknown_ops:
        yield "unknown   " + ", ".join(f"{op} ({n})" for op, n in report.unknown_ops.items())
    yield from (f"note      {note}" for note in report.notes)


def show_report(report: Report) -> None:
    show_warnings(report.warnings)
    for line in summary_lines(report):
        say(line)


def show_op_counts(report: Report) -> None:
    used = [name for name in _PRECISIONS if any(name in counts for counts in report.ops.values())]
    rows = [(op, *(counts.get(name, 0) for name in used)) for op, counts in report.ops.items()]
    show_table(("op", *used), rows)


def show_reasons(report: Report) -> None:
    kept = [row for row in report.nodes if row.precision == "float32" and row.cause]
    first = {(row.cause, row.op): row for row in reversed(kept)}
    counts = Counter((row.cause, row.op) for row in kept)
    rows = [
        (*key, count, first[key].name, first[key].detail) for key, count in sorted(counts.items())
    ]
    if rows:
        show_table(("fp32 for", "op", "nodes", "first node", "why"), rows)


def show_shares(report: Report) -> None:
    shares = report.search.shares if report.search else {}
    ranked = sorted((r for r in report.nodes if r.name in shares), key=lambda r: -shares[r.name])
    rows = [(r.name, r.op, share_text(shares[r.name]), r.precision) for r in ranked]
    if rows:
        say("")
        show_table(("node", "op", "share of the error in 16 bits", "now"), rows[:_SHARES_IN_TABLE])


def show_unfused(report: Report) -> None:
    """Reasons that differ only in their names and numbers count as one."""
    alike: dict[str, list[str]] = {}
    for name, why in report.unfused.items():
        alike.setdefault(re.sub(r"'[^']*'|[\d.]+", "", why), []).append(name)
    rows = [(len(names), names[0], report.unfused[names[0]]) for names in alike.values()]
    if rows:
        say("")
        show_table(("Softmax", "first node", "why it is not fused into attention"), rows)


def show_nodes(report: Report) -> None:
    shares = report.search.shares if report.search else {}
    for row in report.nodes:
        why = f" ({row.cause}): {row.detail}" if row.cause else ""
        if (share := shares.get(row.name)) is not None:
            why += f"; its share of the error in 16 bits is {share_text(share)}"
        say(f"{row.name}: {row.op} in {row.precision}{why}")
        if row.name in report.unfused:
            say(f"  not fused into attention: {report.unfused[row.name]}")


def show_timings(report: Report) -> None:
    show_table(("pass", "ms"), [(name, round(1000 * seconds)) for name, seconds in report.timings])
