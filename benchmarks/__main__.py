"""Measures ampc beside its peers, and rewrites the tables in docs/benchmarks.md."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from ampc.support.files import write_text
from benchmarks import (
    accuracy,
    cost,
    counts,
    decoders,
    exports,
    fusion,
    gpu,
    lora,
    memory,
    scale,
    search,
    tensorrt,
    training,
    webgpu,
)
from benchmarks.harness import ROOT, Bench, machine, say
from benchmarks.results import Result, replace_between_markers, section_text
from models.corpus import CORPUS

PAGE = ROOT / "docs" / "benchmarks.md"
# cost comes first, so that the sections after it reuse the conversions that it times.
SECTIONS: dict[str, Callable[[Bench], Result]] = {
    "cost": cost.measure,
    "accuracy": accuracy.measure,
    "search": search.measure,
    "webgpu": webgpu.measure,
    "tensorrt": tensorrt.measure,
    "counts": counts.measure,
    "fusion": fusion.measure,
    "decoders": decoders.measure,
    "scale": scale.measure,
    "step-counts": training.measure_counts,
    "step-memory": memory.measure,
    "cpu-steps": training.measure_cpu,
    "gradients": training.measure_gradients,
    "exports": exports.measure,
    "lora": lora.measure,
    "gpu": gpu.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    add("--work", type=Path, default=ROOT / "build" / "bench", help="for outputs and results")
    add("--corpus", type=Path, help="a corpus folder to reuse or fill (default: WORK/corpus)")
    add("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' environment")
    add("--models", nargs="+", choices=CORPUS, help="print results for these alone; store nothing")
    add("--reuse-peers", action="store_true", help="take the peers' costs from an earlier run")
    add("--render", action="store_true", help="only rewrite the page from the stored results")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    return arguments


def render(results: Path) -> None:
    """A section without stored results keeps what the page has.

    The page's machine changes only when every section has been measured on another.
    """
    page = PAGE.read_text(encoding="utf-8")
    files = {name: results / f"{name}.json" for name in SECTIONS}
    stored = {name: Result.load(file) for name, file in files.items() if file.exists()}
    machines = {result.machine for result in stored.values()}
    if len(stored) == len(SECTIONS) and len(machines) == 1:
        page = replace_between_markers(page, "machine", f"Machine: {machines.pop()}.")
    named = re.findall(r"<!-- begin machine -->\nMachine: (.*)\.\n", page)[0]
    for name, result in stored.items():
        page = replace_between_markers(page, name, section_text(result, named))
    write_text(PAGE, page)


def main() -> int:
    """A missed target is a result. Only a section that breaks makes the status 1."""
    arguments = parse_arguments()
    work = arguments.work.resolve()
    results = work / "results"
    results.mkdir(parents=True, exist_ok=True)
    if arguments.render:
        render(results)
        return 0
    corpus, names = (arguments.corpus or work / "corpus").resolve(), arguments.models or CORPUS
    bench = Bench(work, corpus, arguments.peers.absolute(), names, arguments.reuse_peers)
    targets, broken = [], []
    with contextlib.closing(bench):
        for name in (name for name in SECTIONS if name in (arguments.sections or SECTIONS)):
            start = time.monotonic()
            try:
                result = SECTIONS[name](bench)
            except Exception:  # the other sections are still worth their minutes
                traceback.print_exc()
                broken.append(name)
                continue
            result.machine = machine()
            targets += result.targets
            print(f"\n## {name}\n\n{section_text(result)}\n", flush=True)
            say(f"{name} took {time.monotonic() - start:.0f} s")
            if not arguments.models:
                result.save(results / f"{name}.json")
                render(results)
    print(f"{sum(target.met for target in targets)} of {len(targets)} targets met")
    if broken:
        say(f"these sections broke: {', '.join(broken)}")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
