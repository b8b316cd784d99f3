"""CPU time and peak memory of converting the corpus, as whole processes."""

from __future__ import annotations

from benchmarks.harness import Bench
from benchmarks.results import Result, joined

TITLES = {"no-probe": "ampc `--no-probe`", "ort": "ORT", "data": "ampc `--data`", "modelopt": "MO"}


def measure(bench: Bench) -> Result:
    runs = {
        (name, way): bench.converted(name, way, timed=True).run
        for name in bench.names
        for way in TITLES
        if (name, way) != ("piper", "modelopt")  # it takes minutes, and no target needs it
    }

    def cell(name: str, way: str) -> str:
        if (name, way) not in runs:
            return "not timed"
        run = runs[name, way]
        return joined([run.cpu_s], ".1f") + ("" if run.status else f" s, {run.peak_mb:.0f} MB")

    result = Result()
    rows = [[name, *(cell(name, way) for way in TITLES)] for name in bench.names]
    result.table(("CPU time, peak memory", *TITLES.values()), rows)
    if bench.reuse_peers:
        result.blocks.append("The peers' figures are from an earlier run (`--reuse-peers`).")
    # piper needs a search for the nodes to keep in fp32, which no peer attempts.
    without_piper = [name for name in bench.names if name != "piper"]
    for ours, theirs, limit, names, scope in (
        ("no-probe", "ort", 1, bench.names, ""),
        ("data", "modelopt", 0.5, without_piper, ", but for piper"),
    ):
        if names:
            what = f"{TITLES[ours]} / {TITLES[theirs]}{scope}"
            totals = [sum(runs[name, way].cpu_s for name in names) for way in (ours, theirs)]
            result.at_most(f"Total CPU time, {what}", limit, totals[0] / totals[1])
            peaks = {name: runs[name, ours].peak_mb / runs[name, theirs].peak_mb for name in names}
            result.at_most(f"Peak memory, {what}", limit, peaks)
    return result
