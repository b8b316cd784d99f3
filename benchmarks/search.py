"""What the search costs and keeps, on the corpus models whose first plan is not good enough."""

from __future__ import annotations

import json

from benchmarks.accuracy import HARD, OURS, judge
from benchmarks.harness import Bench
from benchmarks.results import FAILED, Result, shown
from models import corpus

SEARCHED = ((HARD, "data"), (HARD, "bf16"), ("dinov2-small", "bf16"))
MOST_RUNS = 20


def measure(bench: Bench) -> Result:
    rows, runs, used = [], {}, {}
    for name, way in (pair for pair in SEARCHED if pair[0] in bench.names):
        title, made = f"{name}, {OURS[way]}", bench.converted(name, way, timed=True)
        if made.path is None:
            runs[title] = used[title] = FAILED
            continue
        report, source = json.loads(made.run.stdout), bench.entry(name)
        search = report["search"] or {"trials": 0, "gradients": 0}
        held_out = bench.feeds(name, "held_out.npz")
        error = judge(made.path, source, [held_out], [corpus.run(source, held_out)]).worst
        runs[title] = report["check"]["runs"] + search["gradients"]
        used[title] = error / report["check"]["tolerance"]
        effort = f"{search['trials']} / {search['gradients']}"
        cost = f"{made.run.cpu_s:.1f} s, {made.run.peak_mb:.0f} MB"
        rows.append((title, effort, f"{report['low_share']:.1%}", shown(used[title], ".2f"), cost))
    result = Result()
    header = ("Trials / gradients", "Work in 16 bits", "Held-out error / tolerance")
    result.table(("Model", *header, "CPU time, peak memory"), rows)
    result.at_most("Plans and gradients run", MOST_RUNS, runs, ".0f")
    result.at_most("Held-out error / tolerance", 1, used, ".2f")
    return result
