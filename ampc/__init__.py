"""An automatic mixed precision compiler for ONNX."""

__version__ = "0.1.0"
