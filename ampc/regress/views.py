"""A suite's verdicts as text, JSON, JUnit XML and Markdown. In each, names stay text."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from ampc.regress.run import BROKEN, RECORDED, SuiteRun, Verdict
from ampc.report.terminal import printable
from ampc.report.text import size_text

# An underscore inside a word is not emphasis; "://", "www." and "@" would make links.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def figures(verdict: Verdict) -> str:
    if (found := verdict.snapshot) is None:
        return ""
    if found.losses:
        skipped = f", {found.skipped} skipped" if found.skipped else ""
        measured = f"loss {found.losses[0]:.4g} to {found.losses[-1]:.4g}{skipped}"
    else:
        measured = "unchecked" if found.error is None else f"error {found.error:.2g}"
    return f"{measured}, {found.casts} cast{'s' * (found.casts != 1)}, {size_text(found.size)}"


def details(verdict: Verdict) -> Iterator[str]:
    yield from verdict.faults
    for change in verdict.changes:
        yield f"{'note: ' * (not change.fails and verdict.status != RECORDED)}{change}"
    yield from (f"warning: {warning}" for warning in verdict.warnings)


def conclusion(run: SuiteRun) -> str:
    counts = Counter(verdict.status for verdict in run.verdicts)
    where = "; ".join(dict.fromkeys(device.method for device in run.devices.values()))
    return f"{', '.join(f'{count} {status}' for status, count in counts.items())}; {where}"


def as_json(run: SuiteRun) -> dict[str, Any]:
    devices = run.devices.values()
    return {
        "suite": str(run.suite.path),
        "baseline": str(run.suite.baseline),
        "passed": run.passed,
        "device": ", ".join(dict.fromkeys(device.name for device in devices)),
        "emulated": any(device.emulates for device in devices),
        "software_adapter": any(device.is_software for device in devices),
        "warnings": run.warnings,
        "models": [
            asdict(v) | {"passed": v.passed, "method": run.devices[v.name].method}
            for v in run.verdicts
        ],
    }


def as_junit(run: SuiteRun) -> str:
    """A broken result is an error; a regression or a missing baseline is a failure."""
    name = printable(run.suite.path.stem)
    errors = sum(verdict.status == BROKEN for verdict in run.verdicts)
    totals = {
        "tests": str(len(run.verdicts)),
        "failures": str(sum(not verdict.passed for verdict in run.verdicts) - errors),
        "errors": str(errors),
        "time": f"{sum(verdict.seconds for verdict in run.verdicts):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", {"name": name, **totals})
    for verdict in run.verdicts:
        about = {"classname": name, "name": printable(verdict.name)}
        case = ElementTree.SubElement(suite, "testcase", about, time=f"{verdict.seconds:.3f}")
        lines = [printable(line) for line in details(verdict)]
        if not verdict.passed:
            first = [*verdict.faults, *(str(c) for c in verdict.changes if c.fails)][0]
            tag = "error" if verdict.status == BROKEN else "failure"
            fault = ElementTree.SubElement(case, tag, type=verdict.status, message=printable(first))
            fault.text = "\n".join(lines)
        shown = [figures(verdict), *lines, run.devices[verdict.name].method]
        ElementTree.SubElement(case, "system-out").text = "\n".join(shown)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def as_markdown(run: SuiteRun) -> str:
    summary = [(v.name, v.status, figures(v)) for v in run.verdicts]
    blocks = [
        f"## ampc regress {_text(run.suite.path.name)}: {'passed' if run.passed else 'failed'}",
        f"{conclusion(run)}.",
        _table(("model", "status", "result"), summary),
        _bullets([f"warning: {warning}" for warning in run.warnings]),
    ]
    for verdict in run.verdicts:
        rows = [(c.what, c.baseline, c.now, "yes" * c.fails, c.why) for c in verdict.changes]
        remarks = [*verdict.faults, *(f"warning: {warning}" for warning in verdict.warnings)]
        if rows or remarks:
            blocks += [f"### {_text(verdict.name)}: {verdict.status}", _bullets(remarks)]
            blocks.append(_table(("what", "baseline", "now", "past its slack", "why"), rows))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(item: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(item)), quote=False)


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _table(headers: tuple[str, ...], rows: list[Any]) -> str:
    lines = [headers, ["---"] * len(headers), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""
