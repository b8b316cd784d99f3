"""Launches, traffic, uploads and peak memory of converted models, counted on the null device."""

from __future__ import annotations

from benchmarks.harness import AMPC, COUNTS, NOT_ON_THE_NULL_DEVICE, PEERS, Bench
from benchmarks.results import Result, Target, joined

OVERFLOWS = "flan-t5-small"
"""ORT's converter breaks it, so it is compared with fp32."""


def measure(bench: Bench) -> Result:
    names = [name for name in bench.names if name not in NOT_ON_THE_NULL_DEVICE]
    ways = ("fp32", *PEERS, "data", "bf16")
    plans = {
        (name, way): bench.plan(
            bench.entry(name) if way == "fp32" else bench.converted(name, way).path,
            bench.feeds(name),
        )
        for name in names
        for way in ways
    }
    result = Result()
    for key, (title, spec) in COUNTS.items():
        rows = [[name, *(joined([plans[name, way][key]], spec) for way in ways)] for name in names]
        result.table((title, "fp32", *PEERS.values(), "ampc fp16", "ampc bf16"), rows)

    def ratios(key: str, way: str, base: str, among: list[str]) -> dict[str, float]:
        return {name: plans[name, way][key] / plans[name, base][key] for name in among}

    safe, unsafe = [n for n in names if n != OVERFLOWS], [n for n in names if n == OVERFLOWS]
    scope = f"but for {OVERFLOWS}"
    result.at_most(
        f"fp16 traffic / ORT's, {scope}", 1.03, ratios("traffic_mb", "data", "ort", safe)
    )
    result.at_most(f"fp16 launches / ORT's, {scope}", 1.03, ratios("launches", "data", "ort", safe))
    result.at_most("fp16 traffic / fp32's", 0.65, ratios("traffic_mb", "data", "fp32", unsafe))
    result.at_most("fp16 launches / fp32's", 1, ratios("launches", "data", "fp32", unsafe))
    result.at_most("bf16 traffic / fp32's", 0.7, ratios("traffic_mb", "bf16", "fp32", names))
    on_cpu = {name: plans[name, "bf16"]["cpu_float_nodes"] for name in names}
    result.at_most("bf16 float nodes left on the CPU", 0, on_cpu, ".0f")
    for name in sorted(NOT_ON_THE_NULL_DEVICE.intersection(bench.names)):
        path = bench.converted(name, "bf16").path
        loads = path is not None and bench.null_device.load_error(path) is None
        result.targets.append(
            Target(f"{name} in bf16", "loads", "loads" if loads else "fails", loads)
        )
    if "minilm" in names:
        result.at_most("Launches of minilm, fused by ORT first", 68, fused_launches(bench), ".0f")
    return result


def fused_launches(bench: Bench, name: str = "minilm") -> float:
    fused, out = bench.converted(name, "fused").path, bench.folder(name) / "fused.fp16.onnx"
    flags = ["--device", "cpu", "--data", bench.entry(name, "feeds.npz")]
    failed = fused is None or bench.run([AMPC, "convert", fused, "-o", out, *flags]).status
    return bench.plan(None if failed else out, bench.feeds(name))["launches"]
