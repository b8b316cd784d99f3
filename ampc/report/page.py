"""The frame of an HTML report. Whatever comes from a model passes through ``text`` or ``page``."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from ampc.report.terminal import printable

Number = float | str | None


def text(item: object) -> str:
    return html.escape(printable(str(item)))


def number(value: float | None, digits: int = 5) -> Number:
    """For JSON, which has no word for a number that is not finite; JavaScript reads these."""
    if value is None:
        return None
    return float(f"{value:.{digits}g}") if math.isfinite(value) else json.dumps(value)


def tile(label: str, value: str, remark: str = "", tone: str = "") -> str:
    return (
        f'<div class="tile {tone}"><dt>{text(label)}</dt>'
        f'<dd class="value">{text(value)}</dd><dd>{text(remark)}</dd></div>'
    )


def remarks(lines: Iterable[str], tone: str = "") -> str:
    return "".join(f'<p class="remark {tone}">{text(line)}</p>' for line in lines)


def section(name: str, heading: str, lead: str, body: str = "") -> str:
    """The page's script finds it by ``name``, and appends a chart or a table."""
    return (
        f'<section id="{name}"><h2>{text(heading)}</h2>'
        f'<p class="lead">{text(lead)}</p>{body}</section>'
    )


def page(
    title: str,
    subtitle: str,
    tiles: Iterable[str],
    parts: Iterable[str],
    script: str,
    data: Mapping[str, Any],
) -> str:
    """``script`` names the asset that draws ``data``. Its policy lets nothing else run or load."""
    style = _asset("report.css")
    code = "\n".join(map(_asset, ("common.js", "chart.js", "table.js", script)))
    payload = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(code)}'"
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(title)}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{text(title)}</h1><p>{text(subtitle)}</p></header>
<dl class="tiles">{"".join(tiles)}</dl>
<noscript><p class="remark warning">The charts and tables need JavaScript.</p></noscript>
{body}
<script id="data" type="application/json">{payload}</script>
<script>{code}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return (resources.files("ampc.report") / "assets" / name).read_text("utf-8")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
