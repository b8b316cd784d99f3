"""Any runtime: whatever the ONNX schemas allow, with kernels that are taken to be like CUDA's."""

from ampc.targets import cuda
from ampc.targets.target import Target

TARGET = Target(
    "onnx", device="cuda", arithmetic=cuda.TARGET.arithmetic, fusions=cuda.TARGET.fusions
)
