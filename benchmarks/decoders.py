"""Decoders, converted from one prompt's tokens: what they generate, and what a step costs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.harness import AMPC, Bench
from benchmarks.results import FAILED, Result, joined
from models.corpus import DECODERS

TOKENS = 30
ROWS, NEW, CACHED = 2, 4, 35
"""The step that is counted."""


def ampc(bench: Bench, *arguments: str | Path) -> dict[str, Any]:
    """A failed check is a result, and the targets judge it."""
    run = bench.run([AMPC, *arguments, "--device", "cpu", "--json"], expected=(0, 1))
    report: dict[str, Any] = json.loads(run.stdout)
    return report


def each_alone(batch: dict[str, np.ndarray], folder: Path) -> Path:
    """A file for each prompt, with its tokens and nothing else."""
    folder.mkdir(exist_ok=True)
    for row, (ids, mask) in enumerate(
        zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ):
        np.savez(folder / f"{row}.npz", input_ids=ids[None, mask > 0])
    return folder


def step_counts(bench: Bench, model: Path) -> dict[str, float]:
    feeds = {
        "input_ids": np.ones((ROWS, NEW), np.int64),
        "attention_mask": np.ones((ROWS, CACHED + NEW), np.int64),
        "position_ids": np.tile(np.arange(CACHED, CACHED + NEW), (ROWS, 1)),
    }
    for value in onnx.load(model).graph.input:
        if value.name not in feeds:
            tensor = value.type.tensor_type
            shape = (ROWS, tensor.shape.dim[1].dim_value, CACHED, tensor.shape.dim[3].dim_value)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feeds[value.name] = np.zeros(shape, dtype)
    return bench.plan(model, feeds)


def low_cache_share(model: Path) -> float:
    graph = onnx.load(model).graph
    cache = [v for v in (*graph.input, *graph.output) if v.name.startswith(("past", "present"))]
    return float(np.mean([v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for v in cache]))


def measure(bench: Bench) -> Result:
    rows, counts, alike, caches, errors, launches, traffic = [], [], {}, {}, {}, {}, {}
    for name in DECODERS:
        source, folder = bench.entry(name), bench.folder(name)
        prompt = each_alone(bench.feeds(name), folder / "prompt")
        others = each_alone(bench.feeds(name, "held_out.npz"), folder / "others")
        low, together = folder / "low-cache.onnx", bench.entry(name, "held_out.npz")
        made = ampc(bench, "convert", source, "-o", low, "--data", prompt, "--low-cache")
        alone = ampc(bench, "check", source, low, "--data", others)
        padded = ampc(bench, "check", source, low, "--data", together, "--generate", str(TOKENS))
        prompts = padded["generation"]["prompts"]
        same = [TOKENS if p["parts_at"] is None else p["parts_at"] for p in prompts]
        lead = min((margin for p in prompts for margin in p["margins"]), default=FAILED)
        figures = [FAILED if r["error"] is None else r["error"] for r in (made, alone, padded)]
        alike[name], caches[name], errors[name] = min(same), low_cache_share(low), figures[1]
        rows.append(
            (
                name,
                joined(same, "d"),
                joined([lead], ".3f"),
                joined(figures, ".1e"),
                joined([low.stat().st_size / source.stat().st_size], ".3f"),
                joined([made["low_share"]], ".3f"),
            )
        )
        plans = [step_counts(bench, model) for model in (source, low)]
        launches[name], traffic[name] = plans[-1]["launches"], plans[-1]["traffic_mb"]
        counts.append([name, *(joined([p["launches"], p["traffic_mb"]], ".0f") for p in plans)])
    result = Result()
    error = "Error, calibration / others / padded"
    result.table(("Model", "Tokens alike", "Closest choice", error, "Size", "Share of work"), rows)
    result.table(("Launches / traffic in MB (counts)", "fp32", "fp16 with `--low-cache`"), counts)
    result.at_least("Greedy tokens alike on each other prompt", TOKENS, alike, "d")
    result.at_least("Share of the cache in 16 bits", 1, caches, ".2f")
    result.at_most("Error on the other prompts", 1e-2, errors, ".1e")
    result.at_most("Launches with `--low-cache`", 600, launches, ".0f")
    result.at_most("Traffic with `--low-cache`, MB", 317, traffic, ".0f")
    return result
