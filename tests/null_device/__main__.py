"""Runs a command with ONNX Runtime's CUDA provider on the null device."""

import argparse
import os
import sys

from tests.null_device import Unavailable, environment

parser = argparse.ArgumentParser("python -m tests.null_device", description=__doc__)
parser.add_argument("--gpus", type=int, default=1, help="how many devices there are")
parser.add_argument("--sm", type=int, choices=[80, 90], default=90, help="their compute capability")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
try:
    os.execvpe(given.program, [given.program, *given.arguments], environment(given.gpus, given.sm))
except (Unavailable, OSError) as error:
    sys.exit(f"cannot run {given.program} on the null device: {error}")
