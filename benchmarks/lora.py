"""LoRA on SmolLM2-135M, beside peft and from the same adapter, and on a 4-bit base."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.harness import COUNTS, Bench, Run
from benchmarks.lora_job import RATE
from benchmarks.results import FAILED, Result, joined, shown

NAME = "smollm2"
COUNTED_BATCH = (2, 256)
PRECISIONS = {
    "O0": ["--level", "O0"],
    "fp16": ["--level", "O2"],
    "bf16": ["--level", "O2", "--dtype", "bfloat16"],
}


def measure(bench: Bench) -> Result:
    result = Result()
    folder = bench.folder("lora")
    bench.run(bench.peer("peft_steps", "prepare", folder))
    peft = bench.run(bench.peer("peft_steps", "train", folder))
    bases = dict.fromkeys(PRECISIONS, bench.entry(NAME)) | {"4 bits": quantized(bench, folder)}
    steps = {way: compiled(bench, folder, way, base) for way, base in bases.items()}
    runs = {way: action(bench, folder, step, "train") for way, step in steps.items()}
    gaps = {
        way: np.abs(np.subtract(run.figure("losses"), peft.figure("losses")))
        for way, run in runs.items()
    }
    shares = {way: float(np.max(gap / peft.figure("losses"))) for way, gap in gaps.items()}

    rows = [("peft, fp32", ends(peft), "", shown(peft.peak_mb, ".0f"))]
    rows += [
        (f"ampc, {way}", ends(run), shown(shares[way], ".1e"), shown(run.peak_mb, ".0f"))
        for way, run in runs.items()
    ]
    result.table(("", "First / last loss", "Largest gap, as a share", "Peak host memory, MB"), rows)
    result.at_most("Absolute gap to peft's loss at O0", 1e-3, float(gaps["O0"].max()), ".1e")
    low = {way: shares[way] for way in ("fp16", "bf16")}
    result.at_most("Gap in 16 bits, as a share of peft's loss", 0.02, low, ".1e")
    result.at_most("Peak memory at O0 / peft's", 1, runs["O0"].peak_mb / peft.peak_mb, ".2f")

    judged = {way: action(bench, folder, steps[way], "judge") for way in ("O0", "4 bits")}
    held_out = {way: [run.figure("before"), run.figure("after")] for way, run in judged.items()}
    rows = [(way, joined(pair, ".3f")) for way, pair in held_out.items()]
    result.table(("", "Held-out loss, before / after"), rows)
    before, after = held_out["4 bits"]
    result.at_most("Held-out loss in 4 bits, after / before", 0.9, after / before)
    error = logits_error(bench, folder, steps["O0"])
    result.at_most(
        "Error of peft's logits with ampc's adapter, against the export", 1e-4, error, ".1e"
    )

    ones = np.ones(COUNTED_BATCH, np.int64)
    feeds = dict.fromkeys(("input_ids", "attention_mask", "position_ids", "labels"), ones)
    plans = {way: bench.plan(steps[way], feeds) for way in ("fp16", "bf16", "4 bits")}
    rows = [
        [way, *(shown(plan[key], spec) for key, (_, spec) in COUNTS.items())]
        for way, plan in plans.items()
    ]
    result.table(("A step on 2 x 256", *(title for title, _ in COUNTS.values())), rows)
    launches = {way: plans[way]["launches"] for way in ("fp16", "bf16")}
    result.at_most("Launches of the step", 3000, launches, ".0f")
    on_cpu = {way: plan["cpu_float_nodes"] for way, plan in plans.items()}
    result.at_most("Float nodes left on the CPU", 0, on_cpu, ".0f")
    return result


def quantized(bench: Bench, folder: Path) -> Path:
    """By ONNX Runtime's quantizer, which does not write over a file."""
    for old in folder.glob("base.q4.onnx*"):
        old.unlink()
    command = [sys.executable, "-m", "onnxruntime.quantization.matmul_nbits_quantizer"]
    out = folder / "base.q4.onnx"
    bench.run([*command, "--input_model", bench.entry(NAME), "--output_model", out])
    return out


def compiled(bench: Bench, folder: Path, way: str, base: Path) -> Path | None:
    flags = ["--loss", "causal_lm:logits", "--lr", str(RATE), "--weights", str(folder / "start")]
    out = folder / f"{way.replace(' ', '-')}.onnx"
    return bench.compiled(base, out, *flags, *PRECISIONS.get(way, PRECISIONS["fp16"]))


def action(bench: Bench, folder: Path, step: Path | None, name: str) -> Run:
    if step is None:
        return Run(2, FAILED, FAILED)
    return bench.run([sys.executable, "-m", "benchmarks.lora_steps", folder, step, name])


def ends(run: Run) -> str:
    losses = np.atleast_1d(run.figure("losses"))
    return joined([losses[0], losses[-1]], ".4f")


def logits_error(bench: Bench, folder: Path, step: Path | None) -> float:
    """Relative L2, with the export given an empty cache."""
    if (
        step is None
        or bench.run(
            bench.peer("peft_steps", "logits", folder, step.with_suffix(".adapter"))
        ).status
    ):
        return FAILED
    session = onnxruntime.InferenceSession(step.with_suffix(".trained.onnx"))
    given, expected = dict(np.load(folder / "held_out.npz")), np.load(folder / "peft_logits.npy")
    feeds = {
        value.name: given[value.name]
        if value.name in given
        else np.zeros((len(expected), value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
    }
    (logits,) = session.run(["logits"], feeds)
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
