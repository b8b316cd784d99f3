"""Runs in the Python of an old ONNX Runtime: ``on_old_runtime.py FOLDER...``.

Each folder holds model.onnx and feeds.npz, and gets outputs.npz or error.txt.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
for folder in map(Path, sys.argv[1:]):
    try:
        session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"), options, ["CPUExecutionProvider"]
        )
        outputs = session.run(None, dict(np.load(folder / "feeds.npz")))
        names = [output.name for output in session.get_outputs()]
        np.savez(folder / "outputs.npz", **{names[i]: array for i, array in enumerate(outputs)})
    except Exception as error:
        (folder / "error.txt").write_text(str(error), encoding="utf-8")
print(onnxruntime.__version__)
