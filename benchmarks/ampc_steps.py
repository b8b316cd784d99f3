"""usage: python -m benchmarks.ampc_steps WORKLOAD STEP.onnx DEVICE"""

import sys

import ampc
from benchmarks.workloads import WORKLOADS, batch, time_steps

if __name__ == "__main__":
    name, step, device = sys.argv[1:]
    trainer, feeds = ampc.Trainer(step, device=device), batch(name)
    time_steps(lambda: trainer.step(feeds).loss, WORKLOADS[name].steps)
