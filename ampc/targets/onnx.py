"""Any runtime: whatever the ONNX schemas allow."""

from ampc.targets.target import Target

TARGET = Target("onnx")
