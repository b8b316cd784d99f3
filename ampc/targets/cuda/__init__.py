"""ONNX Runtime's CUDA provider."""

from ampc.targets import fusions
from ampc.targets.cuda.arithmetic import arithmetic
from ampc.targets.cuda.quirks import quirk
from ampc.targets.kernels import KernelTable
from ampc.targets.target import AttentionPolicy, Limits, OpsetPolicy, Target

_KERNELS = KernelTable.of_package(__name__)

TARGET = Target(
    "cuda",
    device="cuda",
    kernels=_KERNELS,
    quirk=quirk,
    arithmetic=arithmetic,
    fusions=(
        fusions.PRODUCT_AND_BIAS,
        *fusions.SCALED_PRODUCT,
        fusions.BIAS_AND_GELU,
        fusions.SKIP_AND_NORM,
        fusions.BIAS_AND_SOFTMAX,
        *fusions.QUICK_GELU,
    ),
    attention=AttentionPolicy(
        ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention", "Attention"),
        # On an sm80 the runtime's own ops fuse nothing in bf16.
        bfloat16_ops=("Attention", "com.microsoft.MultiHeadAttention"),
        misaligns_masks=True,
    ),
    opsets=OpsetPolicy(_KERNELS.newest_opset, raises_to_fuse=True),
    limits=Limits(
        uneven_split_pieces=4,
        uneven_concat_pieces=32,
        even_split_pieces=32,
        gathered_elements=2**31 - 1,
        exactly_counted=2**24,
    ),
)
