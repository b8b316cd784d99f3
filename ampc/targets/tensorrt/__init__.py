"""NVIDIA's TensorRT, strongly typed: a model's own types decide what each layer computes in."""

from ampc.targets import fusions
from ampc.targets.kernels import KernelTable
from ampc.targets.target import AttentionPolicy, Limits, OpsetPolicy, Target
from ampc.targets.tensorrt.arithmetic import arithmetic
from ampc.targets.tensorrt.quirks import HEAD_SIZES, quirk

TARGET = Target(
    "tensorrt",
    kernels=KernelTable.of_package(__name__),
    falls_back=False,
    quirk=quirk,
    arithmetic=arithmetic,
    sums_products_in_fp32=False,
    fuses_widened_factors=True,
    fuses_quantized=True,
    fusions=(
        fusions.PRODUCT_AND_BIAS,
        fusions.CONV_AND_ACTIVATION,
        *fusions.SCALED_PRODUCT,
        fusions.BIAS_AND_SOFTMAX,
    ),
    attention=AttentionPolicy(
        head_multiple=HEAD_SIZES.step,
        smallest_head=HEAD_SIZES[0],
        largest_head=HEAD_SIZES[-1],
        is_by_head=True,
    ),
    # The parser reads any number as the opset. NVIDIA documents it up to this one.
    opsets=OpsetPolicy(24, raises_to_fuse=True),
    limits=Limits(scatters_add=False),
)
