"""The HTML report of a training run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ampc.report.page import number, page, remarks, section, tile

Records = Sequence[Mapping[str, Any]]

_MOST_POINTS = 10_000


def training_page(records: Records, title: str) -> str:
    """``records`` are those of a run's log. In a long run, each point stands for several steps."""
    steps = [record for record in records if "loss" in record]
    evaluations = [record for record in records if "eval_loss" in record]
    width = _width(steps)
    spans = [_span(steps[start : start + width]) for start in range(0, len(steps), width)]
    shown = evaluations[::-1][:: _width(evaluations)][::-1]  # thinned so as to keep the last
    data = {
        "steps": {key: [span[key] for span in spans] for key in (spans[0] if spans else ())},
        "evaluations": {
            "step": [record["step"] for record in shown],
            "loss": [number(record["eval_loss"]) for record in shown],
        },
    }
    merged = f" Each point is the mean of {width} steps, inside their range." * (width > 1)
    parts = [remarks(["No step was taken."] * (not steps), "warning")]
    if steps:
        about_scale = "The scale of each step. A step whose gradients overflow is skipped."
        parts += [
            section("loss", "Loss", f"Unscaled.{merged} Drag to zoom."),
            section("scale", "Loss scale and skipped steps", about_scale),
        ]
    if any(span["rate"] is not None for span in spans):
        parts.append(section("rate", "Learning rate", "The base rate of each step."))
    if any(span["norm"] is not None for span in spans):
        about_norm = "The L2 norm of all unscaled gradients, before clipping."
        parts.append(
            section("norm", "Gradient norm", about_norm + " The largest is shown." * (width > 1))
        )
    subtitle = f"Steps {steps[0]['step']:,} to {steps[-1]['step']:,}" if steps else ""
    return page(title, subtitle, _tiles(steps, evaluations), parts, "training.js", data)


def _width(records: Records) -> int:
    return max(1, math.ceil(len(records) / _MOST_POINTS))


def _span(steps: Records) -> dict[str, Any]:
    """No spike, skipped step or non-finite loss is lost in merging."""
    finite = [record["loss"] for record in steps if math.isfinite(record["loss"])]
    scales = [record["loss_scale"] for record in steps if record.get("loss_scale") is not None]
    norms = [record["grad_norm"] for record in steps if record.get("grad_norm") is not None]
    return {
        "first": steps[0]["step"],
        "step": steps[-1]["step"],
        "loss": number(sum(finite) / len(finite) if finite else None),
        "least": number(min(finite, default=None)),
        "most": number(max(finite, default=None)),
        "notFinite": len(steps) - len(finite),
        "scale": number(min(scales, default=None), 9),
        "skipped": sum(bool(record.get("skipped")) for record in steps),
        "norm": number(max(filter(math.isfinite, norms), default=None)),
        "rate": number(steps[-1].get("learning_rate")),
    }


def _tiles(steps: Records, evaluations: Records) -> Iterator[str]:
    yield tile("Steps", f"{len(steps):,}")
    if steps:
        last, skipped = steps[-1], sum(bool(record.get("skipped")) for record in steps)
        tone = "" if math.isfinite(last["loss"]) else "bad"
        yield tile("Last loss", f"{last['loss']:.4g}", f"from {steps[0]['loss']:.4g}", tone)
        share = f"{skipped / len(steps):.2%} of the steps"
        yield tile("Skipped", f"{skipped:,}", share, "bad" * (skipped == len(steps)))
        if last.get("loss_scale") is not None:
            yield tile("Loss scale", f"{last['loss_scale']:,.9g}", "at the last step")
    if evaluations:
        latest = evaluations[-1]
        yield tile("Evaluation loss", f"{latest['eval_loss']:.4g}", f"at step {latest['step']:,}")
        for key, figure in latest.items():
            if key.startswith("eval_") and key != "eval_loss" and figure is not None:
                name = key.removeprefix("eval_").removeprefix("metric_")
                yield tile(f"Evaluation {name}", f"{figure:.4g}", f"at step {latest['step']:,}")
