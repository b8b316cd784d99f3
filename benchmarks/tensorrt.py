"""Conversions and steps for TensorRT: whether its builder takes them, and their emulated errors."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import onnx

from ampc.api.bench import settled_gradients
from ampc.runtime.compare import relative_error
from ampc.step.step import Step
from benchmarks.harness import Bench
from benchmarks.results import FAILED, Result, Target, shown
from benchmarks.workloads import WORKLOADS, batch
from tests import engines

WAYS = {"tensorrt": "fp16", "tensorrt-bf16": "bf16"}
STEP, STEP_BATCH = "minilm", (4, 32)


def builds(bench: Bench, model: Path | None, feeds: Path) -> bool:
    command = [sys.executable, "-m", "tests.engines", "--data", feeds]
    return model is not None and bench.run([*command, model]).status == 0


def fused_attentions(model: Path) -> int:
    graph = onnx.load(model, load_external_data=False).graph
    return sum(node.op_type == "Attention" for node in graph.node)


def conversions(bench: Bench, result: Result) -> None:
    rows, refused = [], []
    for name in bench.names:
        feeds = bench.entry(name, "feeds.npz")
        if not builds(bench, bench.entry(name), feeds):
            rows.append([name, "fp32", "no", "", "", ""])
            continue
        for way, dtype in WAYS.items():
            made = bench.converted(name, way)
            is_built = builds(bench, made.path, feeds)
            refused += [] if is_built else [f"{name} in {dtype}"]
            figures = ["fails"] * 3
            if made.path is not None:
                report = json.loads(made.run.stdout)
                figures = [
                    shown(report["error"], ".1e"),
                    shown(report["low_share"], ".0%"),
                    str(fused_attentions(made.path)),
                ]
            rows.append([name, dtype, "yes" if is_built else "no", *figures])
    result.table(
        ("Model", "Type", "Builds", "Emulated error", "16-bit work", "Fused attentions"), rows
    )
    what = "Conversions that do not build, of models that do in fp32"
    result.targets.append(Target(what, "none", ", ".join(refused) or "none", not refused))


def steps(bench: Bench, result: Result) -> None:
    feeds, folder = batch(STEP, STEP_BATCH), bench.folder(STEP)
    np.savez(folder / "batch.npz", **feeds)
    flags = ["--loss", WORKLOADS[STEP].loss, "--optimizer", "adamw"]

    def compiled(level: str, target: str) -> Path | None:
        out = folder / f"step.{target}.{level}.onnx"
        return bench.compiled(bench.entry(STEP), out, *flags, "--level", level, "--target", target)

    exact = settled_gradients(Step.load(compiled("O0", "cuda")), feeds, "cpu")
    rows, errors, refused = [], {}, []
    for level in ("O1", "O2"):
        step, errors[level] = compiled(level, "tensorrt"), FAILED
        if step is not None:
            found = settled_gradients(Step.load(step), feeds, "cpu")
            flat = (np.concatenate([g[name].ravel() for name in exact]) for g in (exact, found))
            errors[level] = relative_error(*flat)
        is_built = builds(bench, step, folder / "batch.npz")
        refused += [] if is_built else [level]
        rows.append([f"{STEP}, {level}", "yes" if is_built else "no", shown(errors[level], ".1e")])
    result.table(("Step, fp16", "Builds as one engine", "Emulated error of the gradient"), rows)
    what = "Steps that do not build"
    result.targets.append(Target(what, "none", ", ".join(refused) or "none", not refused))
    result.at_most("Emulated error of the gradient", 1e-2, errors, ".1e")


def measure(bench: Bench) -> Result:
    result = Result([f"Built by TensorRT for RTX {engines.version()}. No engine was run."])
    conversions(bench, result)
    if STEP in bench.names:
        steps(bench, result)
    return result
