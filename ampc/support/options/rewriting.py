"""The options of the passes that rewrite the fp32 graph."""

from dataclasses import dataclass

from ampc.support.config import as_names
from ampc.support.options.model import option
from ampc.support.options.precision import ApplyPlan


@dataclass(frozen=True)
class Normalize:
    fold_weights: bool = option(
        False, "Make constants of the weights that are also inputs.", flag="--fold-weights"
    )


@dataclass(frozen=True)
class KeepOpset:
    keep_opset: bool = option(False, "Never raise the model's opset.", flag="--keep-opset")


@dataclass(frozen=True)
class Without:
    without_rewrites: tuple[str, ...] = option(
        (), "Leave out the rewrite of this name.", read=as_names, flag="--without-rewrite",
        metavar="NAME",
    )  # fmt: skip


@dataclass(frozen=True)
class Rescale(Without, ApplyPlan):
    """With a plan, it repeats what was done when that was saved."""


@dataclass(frozen=True)
class Fuse(KeepOpset, Without):
    standard_ops: bool = option(
        False, "Add no op outside the ONNX standard.", flag="--standard-ops"
    )


@dataclass(frozen=True)
class SelectMasks(Without):
    pass


@dataclass(frozen=True)
class Legalize(KeepOpset, Without):
    pass


@dataclass(frozen=True)
class Simplify(Without):
    pass
