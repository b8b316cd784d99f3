from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ampc.cli import common


def command(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="Models, or steps. The first is the reference."),
    ],
    data: Annotated[
        list[Path] | None, typer.Option(metavar="FEEDS", help="Inputs. The first batch is timed.")
    ] = None,
    device: Annotated[
        str, typer.Option(help="auto, cuda or webgpu; or cpu, for fp32 models alone.")
    ] = "auto",
    runs: Annotated[int, typer.Option(help="Timed runs of each.")] = 50,
    warm_up: Annotated[int, typer.Option(help="Runs of each before those.")] = 10,
    as_json: common.AsJson = False,
) -> None:
    """Time models or steps side by side, with their inputs on the device."""
    from ampc.api.bench import bench
    from ampc.report.terminal import say, show_table
    from ampc.runtime.devices import TITLES
    from ampc.support.errors import listing

    with common.status_line() as progress:
        found = bench(models, data or None, device, runs, warm_up, progress)
    if as_json:
        common.print_json(dataclasses.asdict(found) | {"runs": runs, "warm_up": warm_up})
        return
    first = found.results[0]
    rows = [
        (
            result.path,
            f"{result.times.median:.4g}",
            f"{result.times.low:.4g} to {result.times.high:.4g}",
            f"{first.times.median / result.times.median:.2f}x",
            "" if result is first else result.problem or f"{result.error:.1e}",
        )
        for result in found.results
    ]
    show_table(("model", "median, ms", "middle half, ms", "speed", "error"), rows)
    say(f"device    {TITLES[found.device]}: {found.hardware}")
    say(f"inputs    {listing((f'{name} {list(shape)}' for name, shape in found.shapes.items()))}")
    say(f"runs      {runs} of each, in turns, after {warm_up} to warm up")
    for note in found.notes:
        say(f"note      {note}")
