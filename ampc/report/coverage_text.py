"""What a check covered, in words."""

from __future__ import annotations

from collections.abc import Iterator

from ampc.runtime.coverage import Coverage, InputRange, Reach
from ampc.support.errors import listing

_MOST_INPUTS = 3


def covered(coverage: Coverage) -> str:
    """The nodes and the inputs on which the error was measured."""
    total, ran = coverage.nodes, coverage.nodes - len(coverage.unrun)
    nodes = f"{ran} of {total} node{'s' * (total != 1)} of float arithmetic"
    if count := coverage.made_up_batches:
        nodes += f", some through {count} more synthetic batch{'es' * (count > 1)}"
    if count := coverage.steps:
        nodes += f"; {count} more step{'s' * (count > 1)} with the cache fed back"
    inputs = [_input(name, seen) for name, seen in coverage.inputs.items()]
    if (more := len(inputs) - _MOST_INPUTS) > 0:
        inputs[_MOST_INPUTS:] = [f"{more} more input{'s' * (more > 1)}"]
    return "; ".join([nodes, *inputs])


def probed(coverage: Coverage) -> str:
    """The further inputs on which only the tensors' ranges were looked at. Empty if none."""
    return "; ".join(_probes(coverage))


def _input(name: str, seen: InputRange) -> str:
    shape = f"[{', '.join(map(str, seen.shape))}]"
    if seen.least is None or seen.greatest is None:
        return f"{name} {shape}"
    least, greatest = (
        f"{n:.0f}" if 100 <= abs(n) < 1e7 else f"{n:.3g}" for n in (seen.least, seen.greatest)
    )
    return f"{name} {shape} " + (
        f"at {least}" if least == greatest else f"from {least} to {greatest}"
    )


def _probes(coverage: Coverage) -> Iterator[str]:
    for name, rows in coverage.rows.items():
        yield f"{name} on {rows.tried} of {rows.total} rows"
    yield from map(_reach, coverage.magnitudes)


def _reach(reach: Reach) -> str:
    names = listing(reach.inputs).replace("'", "")
    if reach.holds:
        return f"{names} {reach.description}"
    return f"{names} NOT {reach.description}, only to {reach.level:.3g}"
