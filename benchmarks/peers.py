"""usage: python -m benchmarks.peers WAY MODEL OUT [FEEDS.npz]

Converts with another tool, in the peers' environment: defaults, with fp32 inputs and outputs.
"""

from __future__ import annotations

import sys

import onnx


def convert(way: str, source: str, feeds: str | None) -> onnx.ModelProto:
    """Each way imports only its own tool, since imports count toward its cost."""
    if way == "ort":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        return convert_float_to_float16(onnx.load(source), keep_io_types=True)
    if way == "occ":
        from onnxconverter_common.float16 import convert_float_to_float16

        return convert_float_to_float16(onnx.load(source), keep_io_types=True)
    if way == "modelopt":
        from modelopt.onnx.autocast import convert_to_mixed_precision

        return convert_to_mixed_precision(source, keep_io_types=True, calibration_data=feeds)
    if way == "fused":  # still fp32
        from onnxruntime.transformers.optimizer import optimize_model

        optimized = optimize_model(source, model_type="bert", opt_level=0)
        optimized.topological_sort()
        return optimized.model
    sys.exit(f"unknown way {way!r}")


if __name__ == "__main__":
    way, source, out, *feeds = sys.argv[1:]
    onnx.save(convert(way, source, feeds[0] if feeds else None), out)
