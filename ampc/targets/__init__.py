"""What each target can run: ONNX Runtime's CUDA provider, or anything the schemas allow."""

from ampc.targets.kernels import Target, find_target

__all__ = ["Target", "find_target"]
