"""ONNX Runtime's WebGPU provider, natively or in a browser."""

from ampc.targets import fusions
from ampc.targets.kernels import KernelTable
from ampc.targets.target import AttentionPolicy, Limits, OpsetPolicy, Target
from ampc.targets.webgpu.arithmetic import arithmetic
from ampc.targets.webgpu.quirks import quirk

_KERNELS = KernelTable.of_package(__name__)

TARGET = Target(
    "webgpu",
    device="webgpu",
    low_types=("float16",),
    kernels=_KERNELS,
    quirk=quirk,
    arithmetic=arithmetic,
    sums_products_in_fp32=False,
    fusions=(
        fusions.PRODUCT_AND_BIAS,
        fusions.CONV_AND_ACTIVATION,
        fusions.BIAS_AND_GELU,
        fusions.SKIP_AND_NORM,
        *fusions.QUICK_GELU,
    ),
    # With keys and values of one size it takes a flash shader, which is wrong from 32 queries on
    # an adapter whose subgroups have 8 lanes.
    attention=AttentionPolicy(("com.microsoft.MultiHeadAttention",), value_padding=4),
    opsets=OpsetPolicy(_KERNELS.newest_opset, raises_to_fuse=True),
    # A shader is sure of eight storage buffers, and one of them holds the input.
    limits=Limits(split_pieces=7),
)
