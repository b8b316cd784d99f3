"""Training steps: counts on the null device, and time and memory on the CPU beside PyTorch."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import ampc
from ampc.graph.io.save import save_model
from benchmarks.harness import COUNTS, ROOT, Bench, Run
from benchmarks.results import FAILED, Result, Target, joined
from benchmarks.workloads import EXPORTED, LEARNING_RATE, WORKLOADS, batch
from models.corpus import CORPUS
from tests.helpers import parse

ADAMW_STEPS = {
    "minilm": ((32, 128), {"launches": 600, "traffic_mb": 8500}),
    "distilgpt2": ((4, 256), {"launches": 660, "traffic_mb": 17500, "peak_mb": 3300}),
}
"""Each one's batch, and its targets."""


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
    step, peer = compiled(bench, name, level), bench.peer("torch_steps", name, device)
    if step is None:
        return Run(2, FAILED, FAILED), bench.run(peer)
    command = [sys.executable, "-m", "benchmarks.ampc_steps", name, str(step), device]
    ours, theirs = bench.in_turns((command, peer), lambda run: run.figure("ms"))
    return ours, theirs


def update_counts(bench: Bench, tensors: int) -> dict[str, float]:
    """The second half of a step, from the bucket of scaled gradients to the next state."""
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(tensors))
    model = parse(f"g (float[4, 16] h0) => (float[4, 16] h{tensors}) {{ {body} }}")
    for i in range(tensors):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype="f"), f"w{i}"))
    optimizer = ampc.optim.AdamW(LEARNING_RATE, grad_clip=ampc.optim.ClipGradByGlobalNorm(1.0))
    step = ampc.decorate(optimizer, level="O1").minimize(model, loss=f"mse:h{tensors}")
    update, path = step.update_graph(), bench.folder("update") / "update.onnx"
    save_model(update, path)
    (bucket,) = step.manifest.exchange.gradients
    arrays = {name: tensor.numpy() for name, tensor in step.state.items()}
    (fed,) = (value for value in update.graph.inputs if value.name == bucket)
    arrays[bucket] = np.zeros(fed.shape.numpy(), np.float32)
    return bench.plan(path, {v.name: arrays[v.name] for v in update.graph.inputs})


def resnet_step(bench: Bench, name: str = "resnet50", rows: int = 32) -> dict[str, float]:
    flags = ["--loss", "cross_entropy:logits", "--optimizer", "momentum", "--level", "O2"]
    step = bench.compiled(bench.entry(name), bench.folder(name) / "step.O2.onnx", *flags)
    feeds = {key: np.repeat(array[:1], rows, axis=0) for key, array in bench.feeds(name).items()}
    return bench.plan(step, feeds | {"labels": np.zeros(rows, np.int64)})


def counts_beside_pytorch(bench: Bench, result: Result) -> None:
    rows = []
    for name, (shape, limits) in ADAMW_STEPS.items():
        if name not in bench.names:
            continue
        flags = ["--loss", WORKLOADS[name].loss, "--optimizer", "adamw", "--level", "O2"]
        step = bench.compiled(bench.entry(name), bench.folder(name) / "adamw.O2.onnx", *flags)
        plan = bench.plan(step, batch(name, shape))
        peer = bench.run(bench.peer("torch_counts", name, *map(str, shape)))
        pairs = (
            [plan["launches"], peer.figure("ops")],
            [plan["traffic_mb"], peer.figure("traffic_mb")],
            [plan["peak_mb"]],
        )
        rows.append([f"{name}, {shape[0]} x {shape[1]}", *(joined(pair, ".0f") for pair in pairs)])
        for key, limit in limits.items():
            result.at_most(f"{name} with AdamW: {COUNTS[key][0]}", limit, plan[key], ".0f")
    header = ("At O2 with AdamW, ampc / PyTorch", "Launches / ops", "Traffic, MB", "Peak, MB")
    result.table(header, rows)


def measure_counts(bench: Bench) -> Result:
    result = Result()
    counts_beside_pytorch(bench, result)
    updates = {f"{count} tensors": update_counts(bench, count) for count in (10, 200)}
    added = {what: plan["launches"] for what, plan in updates.items()}
    result.at_most("Launches to unscale, check, clip, run AdamW and rescale", 60, added, ".0f")
    steps = {}
    if "minilm" in bench.names:
        for level in ("O0", "O1", "O2"):
            step = compiled(bench, "minilm", level)
            steps[f"minilm step at {level}"] = bench.plan(step, batch("minilm"))
        low, full = steps["minilm step at O2"], steps["minilm step at O0"]
        ratio = low["traffic_mb"] / full["traffic_mb"]
        result.at_most("Traffic of the minilm step, O2 / O0", 0.65, ratio)
        result.at_most("Launches of the minilm step at O2", 750, low["launches"], ".0f")
    if "resnet50" in bench.names:
        steps["resnet50 step at O2"] = resnet_step(bench)
    uploads = {what: plan["upload_mb"] for what, plan in steps.items()}
    result.at_most("MB that a step uploads beside its batch", 2, uploads, ".2f")
    plans = {f"The update of {what}": plan for what, plan in updates.items()}
    plans |= {f"A {what}": plan for what, plan in steps.items()}
    rows = [
        [what, *(joined([plan[key]], spec) for key, (_, spec) in COUNTS.items())]
        for what, plan in plans.items()
    ]
    result.table(("", *(title for title, _ in COUNTS.values())), rows)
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
    result.at_most("Time of an O0 step / PyTorch's: mlp, cnn, minilm", 1, times, ".2f")
    if "distilgpt2" in runs:
        ours, theirs = runs["distilgpt2"]
        ratio = ours.peak_mb / theirs.peak_mb
        result.at_most("Peak memory of distilgpt2's step / PyTorch's", 1.2, ratio, ".2f")
    return result


def measure_gradients(bench: Bench) -> Result:
    """benchmarks/gradients.py is a program of its own, with a page of its own."""
    from benchmarks.gradients import LOSSES

    names = [name for name in LOSSES if name in bench.names]
    result = Result(["The figures are in [Gradients](gradients.md)."])
    if names:
        command = [sys.executable, "-m", "benchmarks.gradients", *bench.options]
        command += ["--models", *names] if len(bench.names) < len(CORPUS) else []
        met = subprocess.run(command, cwd=ROOT).returncode == 0
        result.targets.append(
            Target("The targets on that page", "all", "all" if met else "not all", met)
        )
    return result
