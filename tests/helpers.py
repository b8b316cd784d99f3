"""What many tests need: shared data, short ONNX text, and a measure of error."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
CASES = DATA / "cases"
GOLDEN = DATA / "golden"
TRAINING_GRAPHS = DATA / "training_graphs"


def case_names():
    return sorted(path.parent.name for path in CASES.glob("*/model.onnx"))


def parse(text, opset=21):
    """A ModelProto from ONNX text, such as ``g (float[2] x) => (float[2] y) { y = Relu(x) }``.

    Text without a ``<...>`` header of its own imports ``opset``, and the usual other domains
    where it names them.
    """
    if not text.lstrip().startswith("<"):
        others = {"com.microsoft": 1, "ai.onnx.ml": 3, "custom": 1, "local": 1}
        imports = {"": opset} | {name: v for name, v in others.items() if f"{name}." in text}
        listed = ", ".join(f'"{name}": {version}' for name, version in imports.items())
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        text = f"<ir_version: {max(needed, 8)}, opset_import: [{listed}]>\n{text}"
    return onnx.parser.parse_model(text)


def relative_error(got, expected):
    """Relative L2 error of an array, or of a dict's arrays all together. NaN counts as infinite."""
    if isinstance(expected, Mapping):
        assert set(got) == set(expected), f"names differ: {set(got) ^ set(expected)}"
        pairs = [(got[name], expected[name]) for name in expected]
    else:
        pairs = [(got, expected)]
    distance = size = 0.0
    for have, want in pairs:
        have, want = np.asarray(have, np.float64), np.asarray(want, np.float64)
        assert have.shape == want.shape, f"shape {have.shape} is not {want.shape}"
        distance += np.square(have - want).sum()
        size += np.square(want).sum()
    error = float(np.sqrt(distance / (size or 1)))
    return np.inf if np.isnan(error) else error


def doc_blocks(page, language="python"):
    """The code blocks of a page, which is named from the repository's root."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
