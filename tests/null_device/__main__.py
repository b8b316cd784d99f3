"""usage: python -m tests.null_device COMMAND...

Runs COMMAND with ONNX Runtime's CUDA provider on the null device.
"""

import os
import sys

from tests.null_device import Unavailable, environment

if sys.argv[1:2] in ([], ["-h"], ["--help"]):
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
except (Unavailable, OSError) as error:
    sys.exit(f"cannot run {sys.argv[1]} on the null device: {error}")
