"""Which options each entry point offers, as keywords, as flags and as keys of files."""

from collections.abc import Mapping

from ampc.support.options import precision, rewriting, training
from ampc.support.options.model import Option, options_of


def leaving_out(options: Mapping[str, Option], *names: str) -> dict[str, Option]:
    return {name: found for name, found in options.items() if name not in names}


OP_LISTS = options_of(precision.Lists)
"""Each is a flag, but as keywords and keys they are grouped in ``op_lists``."""

_REWRITING = (rewriting.Fuse, rewriting.SelectMasks, rewriting.Legalize)
_PLANNING = (precision.Classify, precision.Place, precision.ApplyPlan, precision.MeetTolerance)
_MEASURING = (precision.Calibrate, precision.CheckGradients)
_LOSS = (training.ImportTraining, training.ChooseParameters, training.AttachLoss, training.CallBack)

_CONVERTING = (rewriting.Normalize, precision.Calibrate, *_REWRITING, *_PLANNING, precision.Measure)

CONVERT = leaving_out(options_of(*_CONVERTING), *OP_LISTS)
DECORATE = leaving_out(
    options_of(precision.Place, training.ScaleLoss, training.Update), "optimizer"
)
MINIMIZE = leaving_out(
    options_of(
        *_LOSS, *_REWRITING, rewriting.Simplify, training.Backward, *_MEASURING, training.Recompute
    ),
    "keep_opset",  # a step is built at one opset
    "standard_ops",  # and has no others
    "scaled",  # follows from the loss scale
)
CHECK = leaving_out(
    options_of(precision.Calibrate, precision.Measure, precision.Generate), "probe", "headroom"
)
