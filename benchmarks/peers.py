"""usage: python -m benchmarks.peers WAY MODEL OUT [FEEDS.npz]

Converts with another tool, in the peers' environment: defaults, with fp32 inputs and outputs.
"""

from __future__ import annotations

import sys
from pathlib import Path

import onnx

FAMILIES = {
    "minilm": ("bert", 12, 384),
    "distilbert-sst2": ("bert", 12, 768),
    "distilgpt2": ("gpt2", 12, 768),
    "dinov2-small": ("vit", 6, 384),
    "whisper-tiny": ("bart", 6, 384),
    "flan-t5-small": ("t5", 6, 512),
}
"""What ONNX Runtime's optimizer must be told: the family, the heads and the width."""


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
    if way == "opt":
        from onnxruntime.transformers.optimizer import optimize_model

        family, heads, width = FAMILIES[Path(source).parent.name]
        optimized = optimize_model(source, family, heads, width, opt_level=0, use_gpu=True)
        optimized.convert_float_to_float16(keep_io_types=True)
        optimized.topological_sort()
        return optimized.model
    if way == "script":
        import onnx_ir as ir
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        model = ir.from_proto(onnx.load(source))
        optimize_for_ort(model)
        return convert_float_to_float16(ir.to_proto(model), keep_io_types=True)
    sys.exit(f"unknown way {way!r}")


if __name__ == "__main__":
    way, source, out, *feeds = sys.argv[1:]
    onnx.save(convert(way, source, feeds[0] if feeds else None), out)
