"""Why nodes stayed fp32 or unfused, kept in a lowered model's metadata.

``ampc explain`` reads it, and so does a second conversion, which would otherwise lower what the
first one had to measure to keep.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ampc.graph.tensors import dtype_name
from ampc.precision.plan import Decision, Plan
from ampc.rewrite.attention.rewrites import unfused
from ampc.support.config import check_format, parse_json
from ampc.support.errors import AmpcError

KEY = "ampc.precision"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    dtype: str
    level: str
    target: str
    kept: dict[str, Decision]
    """By ``Site.key``."""
    unfused: dict[str, str]
    """Why each Softmax is no part of a fused attention, by its name."""


def write_record(plan: Plan, level: str) -> None:
    site_graph = plan.site_graph
    reasons: dict[Decision, list[str]] = {}
    for site, decision in zip(site_graph.sites, plan.decisions, strict=True):
        if not decision.low and decision.cause != "cast":
            reasons.setdefault(decision, []).append(site.key)
    record: dict[str, Any] = {
        "format": FORMAT,
        "dtype": dtype_name(site_graph.dtype),
        "level": level,
        "target": site_graph.target.name,
        "fp32": [{"cause": d.cause, "detail": d.detail, "results": k} for d, k in reasons.items()],
    }
    if softmaxes := unfused(site_graph.model):
        # A second conversion would find only that they are no longer in fp32.
        first = earlier.unfused if (earlier := read_record(site_graph.model)) else {}
        record["unfused"] = {name: first.get(name, why) for name, why in softmaxes.items()}
    site_graph.model.metadata_props[KEY] = json.dumps(record, separators=(",", ":"))


def read_record(model: ir.Model) -> Record | None:
    if KEY not in model.metadata_props:
        return None
    where = f"the model's {KEY} metadata"
    record = parse_json(model.metadata_props[KEY], where)
    check_format(record, FORMAT, where)
    try:
        kept = {
            key: Decision(False, str(entry["cause"]), str(entry["detail"]))
            for entry in record["fp32"]
            for key in entry["results"]
        }
        softmaxes = {name: str(why) for name, why in record.get("unfused", {}).items()}
        return Record(record["dtype"], record["level"], record["target"], kept, softmaxes)
    except (AttributeError, KeyError, TypeError):
        raise AmpcError(f"{where} is damaged; remove that key") from None
