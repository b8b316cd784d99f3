"""Launches and traffic of transformers at serving sizes, beside the optimizers that fuse."""

from __future__ import annotations

import numpy as np

from benchmarks.accuracy import judge
from benchmarks.harness import Bench
from benchmarks.results import FAILED, Result, joined
from models import corpus

GOALS = {
    "minilm": (66, 390),
    "distilbert-sst2": (75, 760),
    "distilgpt2": (85, 1800),
    "dinov2-small": (140, 245),
    "whisper-tiny": (55, 215),
    "flan-t5-small": (300, 1700),
}
"""Launches, and traffic in MB."""
WAYS = {"opt": "OPT", "script": "SCRIPT", "standard": "ampc `--standard-ops`", "data": "ampc"}
TEXT, TRANSLATION = (8, 256), (8, 128)


def serving_batch(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The null device computes nothing, so only the sizes matter."""
    if "input_ids" not in feeds:
        return feeds
    return {
        name: np.ones(TRANSLATION if name.startswith("decoder") else TEXT, array.dtype)
        for name, array in feeds.items()
    }


def cell(plan: dict[str, float], error: float = FAILED) -> str:
    if np.isnan(plan["launches"]):
        return "fails"
    counts = joined([plan["launches"], plan["traffic_mb"]], ".0f")
    return counts if np.isnan(error) else f"{counts} ({error:.0e})"


def measure(bench: Bench) -> Result:
    rows, plans, errors = [], {}, {}
    for name in (name for name in GOALS if name in bench.names):
        source, feeds = bench.entry(name), bench.feeds(name)
        batch, expected = serving_batch(feeds), corpus.run(source, feeds)
        rows.append([name, cell(bench.plan(source, batch))])
        for way in WAYS:  # ampc's is last, and stays
            path = bench.converted(name, way).path
            plans[name] = bench.plan(path, batch)
            errors[name] = judge(path, source, [feeds], [expected]).worst
            rows[-1].append(cell(plans[name], errors[name]))
    result = Result()
    result.table(("Launches / traffic in MB (error)", "fp32", *WAYS.values()), rows)
    for index, (what, key) in enumerate((("Launches", "launches"), ("Traffic", "traffic_mb"))):
        for name, plan in plans.items():
            result.at_most(f"{what} of {name}", GOALS[name][index], plan[key], ".0f")
    if "flan-t5-small" in plans:
        casts = plans["flan-t5-small"].get("casts", FAILED)
        result.at_most("Casts of flan-t5-small", 10, casts, ".0f")
    result.at_most("Error", 1e-2, errors, ".1e")
    return result
