"""What a rewrite is, and the registry of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ampc.graph.builder import Tensor
from ampc.rewrite.pattern import OPS, Pattern, trace
from ampc.support.errors import AmpcError, did_you_mean

if TYPE_CHECKING:
    from ampc.rewrite.match import Match

Results = Tensor | Sequence[Tensor | None] | None
Check = Callable[["Match"], str | None]
Replacement = Callable[["Match"], Results]


@dataclass(frozen=True)
class Stage:
    """A set of rewrites that run together, and how the driver treats them."""

    name: str
    fuses: bool = False
    """Start from the last node, so that the largest match wins; see through casts that change
    nothing; and hold the replacement to the type and shape of what it replaces."""
    keeps_names: bool = True
    """Every result stays under its name, through a copy if need be. Otherwise only those do that
    are known outside the graph, and replaced nodes are left for the caller to prune."""
    is_optional: bool = True
    """Whether a user may leave its rewrites out."""
    starts_first: bool = False
    """Start from the first node even so, and have later matches share what it built."""


FUSE = Stage("fuse", fuses=True)
FOLD = Stage("fold", fuses=True)
"""Constants folded into weights, ahead of ``KERNELS``. Steps do not take these either."""
ATTENTION = Stage("attention", fuses=True, starts_first=True)
"""Attention and rotary embeddings, ahead of ``KERNELS`` and like them."""
KERNELS = Stage("kernels", fuses=True)
"""Fusions for speed alone, into the larger kernels of a target. Steps do not take them."""
MASKS = Stage("masks")
DECOMPOSE = Stage("decompose")
GRADIENT = Stage("gradient", is_optional=False)
"""Decompositions that serve only to give a node a gradient."""
CPU = Stage("cpu", is_optional=False)
"""Other ways to compute a node, for running it on the CPU provider."""
LIMITS = Stage("limits", is_optional=False)
"""Ways around what a target's kernels get wrong, or do slowly."""
HAZARDS = Stage("hazards", is_optional=False)
"""Ways around what ONNX Runtime's own optimizer gets wrong."""
HEADS = Stage("heads")
"""Moves of attention's heads, in a step that has been simplified."""
SIMPLIFY = Stage("simplify", keeps_names=False)
CLEAN = Stage("clean", keeps_names=False)


@dataclass(frozen=True, eq=False)
class Rewrite:
    name: str
    stage: Stage
    outputs: tuple[Pattern, ...]
    """The first is the root's result. With no others, all of the root's results are replaced."""
    replace: Replacement
    """Builds what stands for the results. None leaves the graph as it is."""
    check: Check | None = None
    """Returns why the match must stay as it is, or None."""
    opset: int = 1
    """The oldest in which the replacement can be written."""
    is_built_in: bool = True
    builds: tuple[str, ...] = ()
    """Ops that the target must have 16-bit kernels for."""

    @property
    def is_standard(self) -> bool:
        return not any("." in op for op in self.builds)

    @property
    def roots(self) -> Collection[str]:
        """The ops that a match may end in, if the pattern names any."""
        return self.outputs[0].roots() or ()


REWRITES: dict[str, Rewrite] = {}
RESCALE = "rescale"
"""It follows a whole stream, which no pattern describes, but is left out by name like the rest."""


def rewrite(
    name: str,
    stage: Stage,
    pattern: Callable[..., Any],
    *,
    check: Check | None = None,
    opset: int = 1,
    builds: Iterable[str] = (),
) -> Callable[[Replacement], Rewrite]:
    """Register the decorated function as the replacement of ``pattern(op, *variables)``."""

    def register(replace: Replacement) -> Rewrite:
        if name in REWRITES:
            raise AmpcError(f"two rewrites have the name {name!r}")
        REWRITES[name] = Rewrite(
            name, stage, trace(pattern), replace, check, opset, builds=tuple(builds)
        )
        return REWRITES[name]

    return register


def decomposition(
    name: str, *op_names: str, check: Check | None = None, opset: int = 1, stage: Stage = DECOMPOSE
) -> Callable[[Replacement], Rewrite]:
    """Register a way to write one node in other ops."""
    return rewrite(name, stage, lambda _: OPS.one_of(*op_names)(...), check=check, opset=opset)


def of_stage(stage: Stage) -> list[Rewrite]:
    """In the order in which they are tried: users' first, and then as they were registered."""
    members = (found for found in REWRITES.values() if found.stage is stage)
    return sorted(members, key=lambda found: found.is_built_in)


def require_known(names: Iterable[str]) -> None:
    known = [RESCALE, *(name for name, found in REWRITES.items() if found.stage.is_optional)]
    for name in names:
        if name not in known:
            raise AmpcError(f"there is no rewrite {name!r}{did_you_mean(name, known)}")
