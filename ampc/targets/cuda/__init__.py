"""ONNX Runtime's CUDA provider."""

from ampc.targets.cuda.quirks import quirk
from ampc.targets.kernels import KernelTable
from ampc.targets.target import Limits, OpsetPolicy, Target

_KERNELS = KernelTable.of_package(__name__)

TARGET = Target(
    "cuda",
    device="cuda",
    kernels=_KERNELS,
    quirk=quirk,
    opsets=OpsetPolicy(_KERNELS.newest_opset, raises_to_fuse=True),
    limits=Limits(uneven_split_pieces=4, uneven_concat_pieces=32, gathered_elements=2**31 - 1),
)
