from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ampc.cli import common
from ampc.cli.flags import given, with_flags
from ampc.support.options.commands import CHECK


@with_flags(CHECK)
def command(
    reference: Annotated[Path, typer.Argument(help="The model that is known to be right.")],
    candidate: Annotated[Path, typer.Argument(help="The model to judge, whoever converted it.")],
    target: Annotated[
        str | None, typer.Option(help="Whose kernels to judge by (the candidate's own, or cuda).")
    ] = None,
    as_json: common.AsJson = False,
    **options: Any,
) -> None:
    """Compare any two models under true rounding."""
    from ampc.api.check import check
    from ampc.report.generation_text import generation_lines
    from ampc.report.terminal import say, show_table
    from ampc.report.text import check_lines, error_text, spread_text
    from ampc.runtime.compare import worst_first

    found = check(reference, candidate, target=target, **given(options, CHECK))
    if as_json:
        common.print_json(found.to_dict())
    else:
        rows = [
            (
                output.name,
                error_text(output),
                f"{output.tolerance:g}",
                spread_text(output),
                "" if output.top1_agreement is None else f"{output.top1_agreement:.1%}",
            )
            for output in worst_first(found.check.outputs)
        ]
        show_table(("output", "error", "tolerance", "over batches", "top-1 agreement"), rows)
        for line in check_lines(found.check):
            say(line)
        for line in generation_lines(found.generation) if found.generation else ():
            say(line)
        say(
            f"kernels   those of {found.check.target}{', emulated' * (found.check.device == 'cpu')}"
        )
        for note in found.notes:
            say(f"note      {note}")
        for verb, node in (("overflow", found.first_overflow), ("diverge", found.first_divergence)):
            if node is not None:
                say(f"first node to {verb}: {node['name']} ({node['op']}), giving {node['result']}")
    raise typer.Exit(0 if found.passed else 1)
