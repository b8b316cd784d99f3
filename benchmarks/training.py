"""Training steps: counts on the null device, and time and memory on the CPU beside PyTorch."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx

import ampc
from benchmarks.harness import Bench, Run
from benchmarks.results import FAILED, Result, joined
from benchmarks.workloads import EXPORTED, LEARNING_RATE, WORKLOADS, batch
from tests.helpers import parse


def workloads(bench: Bench) -> list[str]:
    return [name for name in WORKLOADS if name in (*EXPORTED, *bench.names)]


def compiled(bench: Bench, name: str, level: str) -> Path | None:
    model = bench.folder(name) / "model.onnx" if name in EXPORTED else bench.entry(name)
    if name in EXPORTED and not model.exists():
        bench.run(bench.peer("torch_steps", name, model))
    job = WORKLOADS[name]
    flags = ["--loss", job.loss, "--optimizer", job.optimizer, "--lr", str(LEARNING_RATE)]
    return bench.compiled(
        model, bench.folder(name) / f"step.{level}.onnx", *flags, "--level", level
    )


def side_by_side(bench: Bench, name: str, level: str, device: str) -> tuple[Run, Run]:
    """ampc's run of a workload, and PyTorch's."""
    step = compiled(bench, name, level)
    command = [sys.executable, "-m", "benchmarks.ampc_steps", name, str(step), device]
    ours = bench.run(command) if step else Run(2, FAILED, FAILED)
    return ours, bench.run(bench.peer("torch_steps", name, device))


def update_launches(bench: Bench, tensors: int) -> float:
    """All that compiling adds to a graph in which each gradient costs one launch."""
    names = [f"p{index}" for index in range(tensors)]
    outputs = "".join(f", float[256] {name}_grad" for name in names)
    body = " ".join(f"{name}_grad = Mul({name}, slope)" for name in names)
    model = parse(f"""g (float[256] x) => (float loss{outputs}) <float one = {{1}}> {{
        loss = ReduceSum<keepdims = 0>(x)
        size = Shape(x)
        seed = Expand(one, size)
        slope = Mul(seed, x)
        {body}
    }}""")
    ones = np.ones(256, np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(ones, name) for name in names)
    plain, step = bench.folder("update") / "graph.onnx", bench.folder("update") / "step.onnx"
    onnx.save(model, plain)
    optimizer = ampc.optim.AdamW(LEARNING_RATE, grad_clip=ampc.optim.ClipGradByGlobalNorm(1.0))
    ampc.decorate(optimizer, level="O1").minimize(model, loss="loss").save(step)
    before, after = (bench.plan(path, {"x": ones})["launches"] for path in (plain, step))
    return after - before


def measure_counts(bench: Bench) -> Result:
    result = Result()
    added = {f"{count} tensors": update_launches(bench, count) for count in (10, 200)}
    rows = [(f"The update of {what}", joined([count], ".0f"), "") for what, count in added.items()]
    result.at_most("Launches to unscale, check, clip, run AdamW and rescale", 60, added, ".0f")
    if "minilm" in bench.names:
        plans = {
            level: bench.plan(compiled(bench, "minilm", level), batch("minilm"))
            for level in ("O0", "O1", "O2")
        }
        for level, plan in plans.items():
            figures = (joined([plan[key]], ".0f") for key in ("launches", "traffic_mb"))
            rows.append((f"A minilm step at {level}", *figures))
        ratio = plans["O2"]["traffic_mb"] / plans["O0"]["traffic_mb"]
        result.at_most("Traffic of the minilm step, O2 / O0", 0.65, ratio)
        result.at_most("Launches of the minilm step at O2", 750, plans["O2"]["launches"], ".0f")
    result.table(("", "Launches (a count)", "Traffic, MB (a count)"), rows)
    return result


def comparison_table(result: Result, runs: dict[str, tuple[Run, Run]]) -> None:
    rows = [
        (
            f"{name}, {WORKLOADS[name].optimizer}, {' x '.join(map(str, WORKLOADS[name].batch))}",
            joined([run.figure("ms") for run in pair], ".1f"),
            joined([run.peak_mb for run in pair], ".0f"),
            joined([run.figure("loss") for run in pair], ".4f"),
        )
        for name, pair in runs.items()
    ]
    result.table(("ampc / PyTorch", "Step, ms", "Peak host memory, MB", "First loss"), rows)


def measure_cpu(bench: Bench) -> Result:
    runs = {name: side_by_side(bench, name, "O0", "cpu") for name in workloads(bench)}
    result = Result()
    comparison_table(result, runs)
    times = {name: ours.figure("ms") / theirs.figure("ms") for name, (ours, theirs) in runs.items()}
    times.pop("distilgpt2", None)
    result.at_most("Time of an O0 step / PyTorch's: mlp, cnn, minilm", 1.25, times, ".2f")
    if "distilgpt2" in runs:
        ours, theirs = runs["distilgpt2"]
        ratio = ours.peak_mb / theirs.peak_mb
        result.at_most("Peak memory of distilgpt2's step / PyTorch's", 2, ratio, ".2f")
    return result
