"""Times on a real GPU: converted models, and a training step beside torch.autocast."""

from __future__ import annotations

import json

from benchmarks import training
from benchmarks.harness import AMPC, PEERS, Bench
from benchmarks.results import FAILED, Result, shown
from tests.null_device import has_real_gpu

WAYS = {**PEERS, "data": "ampc fp16", "bf16": "ampc bf16"}


def timed(bench: Bench, name: str) -> tuple[str, dict[str, float]]:
    """The GPU's name, and the median milliseconds of the fp32 model and of each conversion."""
    source = bench.entry(name)
    command = [
        AMPC,
        "bench",
        "--device",
        "cuda",
        "--data",
        bench.entry(name, "feeds.npz"),
        "--json",
    ]
    made = {way: bench.converted(name, way).path for way in WAYS}
    # One that does not load would take the others with it.
    tried = {way: path for way, path in made.items() if path}
    paths = {w: p for w, p in tried.items() if not bench.run([*command, "--runs=2", p]).status}
    paths = {"fp32": source, **paths}
    run = bench.run([*command, *paths.values()])
    if run.status:
        return "", {}
    found = json.loads(run.stdout)
    medians = (result["times"]["median"] for result in found["results"])
    return found["hardware"], dict(zip(paths, medians, strict=True))


def measure(bench: Bench) -> Result:
    if not has_real_gpu():
        return Result(["Not measured: this machine has no GPU. No figure here is a GPU time."])
    times = {name: timed(bench, name) for name in bench.names}
    result = Result([f"On {max(hardware for hardware, _ in times.values())}."])
    rows = [
        [name, *(shown(medians.get(way, FAILED), ".2f") for way in ("fp32", *WAYS))]
        for name, (_, medians) in times.items()
    ]
    result.table(("Inference, ms", "fp32", *WAYS.values()), rows)
    names = training.workloads(bench)
    runs = {name: training.side_by_side(bench, name, "O1", "cuda") for name in names}
    training.comparison_table(result, runs)
    return result
