"""The options of the passes that rewrite the fp32 graph."""

from dataclasses import dataclass

from ampc.support.options.model import option


@dataclass(frozen=True)
class KeepOpset:
    keep_opset: bool = option(False, "Never raise the model's opset.", flag="--keep-opset")


@dataclass(frozen=True)
class Fuse(KeepOpset):
    pass


@dataclass(frozen=True)
class SelectMasks:
    pass


@dataclass(frozen=True)
class Legalize(KeepOpset):
    pass


@dataclass(frozen=True)
class Simplify:
    pass
