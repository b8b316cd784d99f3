"""usage: python tests/released/record.py FOLDER

Writes the installed ampc's public surface into FOLDER, and a small file in each of its formats.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from surface import describe, run

import ampc

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests" / "data" / "cases"
HEADER = '<ir_version: 8, opset_import: ["": 14]>'

# As exporters write them out: an attention mask, LayerNorm, RMSNorm, and Gelu in both forms.
ENCODER = """encoder (int64[B, S] ids, int64[B, S] mask) => (float[B, 3] logits)
<float one = {1}, float two = {2}, float three = {3}, float half = {0.5}, float eps = {1e-5},
 float lowest = {-3.4028235e38}, float root2 = {1.4142135}, float cubic = {0.044715},
 float slope = {0.7978846}, float scale = {0.35}, int64[1] rows = {1}> {
    x = Gather(table, ids)
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    guarded = Add(variance, eps)
    deviation = Sqrt(guarded)
    unit = Div(centred, deviation)
    gained = Mul(unit, gain)
    normed = Add(gained, shift)
    q = MatMul(normed, wq)
    k = MatMul(normed, wk)
    kt = Transpose<perm = [0, 2, 1]>(k)
    raw = MatMul(q, kt)
    scores = Mul(raw, scale)
    keys = Unsqueeze(mask, rows)
    kept = Cast<to = 1>(keys)
    dropped = Sub(one, kept)
    bias = Mul(dropped, lowest)
    masked = Add(scores, bias)
    weights = Softmax<axis = -1>(masked)
    mixed = MatMul(weights, normed)
    h = Add(x, mixed)
    hh = Pow(h, two)
    power = ReduceMean<axes = [-1]>(hh)
    floor = Add(power, eps)
    rms = Sqrt(floor)
    r = Div(h, rms)
    scaled = Mul(r, gain2)
    up = MatMul(scaled, w1)
    u = Add(up, b1)
    ratio = Div(u, root2)
    erf = Erf(ratio)
    gate = Add(erf, one)
    gated = Mul(u, gate)
    g = Mul(gated, half)
    v = MatMul(g, w2)
    cube = Pow(v, three)
    small = Mul(cube, cubic)
    inner = Add(v, small)
    angle = Mul(inner, slope)
    tanh = Tanh(angle)
    gate2 = Add(tanh, one)
    halved = Mul(v, half)
    t = Mul(halved, gate2)
    pooled = ReduceMean<axes = [1], keepdims = 0>(t)
    logits = Gemm(pooled, head, head_bias)
}"""
ENCODER_WEIGHTS = {
    "table": (140, 8), "gain": (8,), "shift": (8,), "wq": (8, 8), "wk": (8, 8), "gain2": (8,),
    "w1": (8, 12), "b1": (12,), "w2": (12, 8), "head": (8, 3), "head_bias": (3,),
}  # fmt: skip
CONVNET = """convnet (float[B, 2, 6, 6] x) => (float[B, 3] logits) {
    c = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    n, next_mean, next_var = BatchNormalization<training_mode = 1>(c, gain, shift, mean, gain_var)
    a = Relu(n)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
    flat = Flatten(p)
    logits = Gemm(flat, head, head_bias)
}"""
CONVNET_WEIGHTS = {
    "kernel": (4, 2, 3, 3), "gain": (4,), "shift": (4,), "mean": (4,), "gain_var": (4,),
    "head": (36, 3), "head_bias": (3,),
}  # fmt: skip

LOSS = 'format = 1\nloss = "cross_entropy:logits"\n'
STEPS = {
    "encoder-o1": """level = "O1"
label_smoothing = 0.1
[optimizer]
kind = "adamw"
learning_rate = { kind = "cosine", learning_rate = 0.01, total_steps = 100, warmup_steps = 2 }
grad_clip = { kind = "global_norm", clip_norm = 1.0 }
[[optimizer.parameters]]
params = ["gain*", "shift"]
weight_decay = 0
""",
    "encoder-o2": """level = "O2"
freeze = ["table"]
init_loss_scaling = 1024
incr_every_n_steps = 4
decr_every_n_nan_or_inf = 2
[op_lists]
fp32 = ["Gemm"]
[optimizer]
kind = "adam"
learning_rate = 0.01
bucket_size = 200
""",
    "convnet-o2": """level = "O2"
init_loss_scaling = 256
[optimizer]
kind = "momentum"
learning_rate = 0.02
use_nesterov = true
weight_decay = { kind = "l2", coeff = 1e-3 }
""",
    "convnet-bf16": """dtype = "bfloat16"
[optimizer]
kind = "sgd"
learning_rate = 0.05
use_multi_tensor = false
""",
}
TRAIN = "format = 1\nsteps = 6\nbatch_size = 8\nseed = 3\neval_every = 3\n"
CONVERSIONS = {
    "checked": ["--data", "encoder.feeds.npz", "--fp32", "Gemm", "--tolerance", "0.02"],
    "unchecked": ["--no-probe", "--level", "O1", "--placement", "follow", "--keep-opset"],
    "bf16": ["--dtype", "bfloat16", "--low-io", "logits", "--headroom", "8"],
}
SUITE = """format = 1

[defaults]
slack = { ops = 1000, size = 1.0, error = 4.0 }

[[models]]
model = "encoder.onnx"
data = "encoder.feeds.npz"
op_lists = { fp32 = ["Softmax"] }

[[models]]
name = "planned"
model = "encoder.onnx"
data = "encoder.feeds.npz"
plan = "checked.plan.json"

[[models]]
name = "piped"
model = "encoder.onnx"
pipeline = "checked.pipeline.toml"

[[models]]
name = "trained"
model = "encoder.onnx"
data = "encoder.npz"
loss = "cross_entropy:logits"
level = "O2"
steps = 8
batch_size = 8
init_loss_scaling = 256
optimizer = { kind = "momentum", learning_rate = 0.05 }
"""


def write_models():
    rng = np.random.default_rng(0)
    for name, text, shapes in (
        ("encoder", ENCODER, ENCODER_WEIGHTS),
        ("convnet", CONVNET, CONVNET_WEIGHTS),
    ):
        model = onnx.parser.parse_model(HEADER + text)
        for node in model.graph.node:
            node.name = f"/{name}/{node.output[0]}"
        for weight, shape in shapes.items():
            array = 0.3 * rng.uniform(-1, 1, shape) + weight.startswith("gain")
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), weight))
        onnx.save(model, f"{name}.onnx")
    labels = rng.integers(3, size=16)
    mask = np.int64(np.arange(6) < rng.integers(2, 7, size=(16, 1)))
    text = {"ids": rng.integers(4, size=(16, 6)) + 4 * labels[:, None], "mask": mask}
    np.savez("encoder.feeds.npz", **text)
    np.savez("encoder.npz", **text, labels=labels)
    np.savez("convnet.npz", x=np.float32(rng.normal(size=(16, 2, 6, 6))), labels=labels)


def write_pipeline(name, *command):
    """The printed file has absolute paths, which would name this machine."""
    text = run(*command, "--print-pipeline").replace(f"{Path.cwd()}/", "")
    Path(f"{name}.pipeline.toml").write_text(text)


def write_steps(scratch):
    """Each step's checkpoint and log stand at step 6; ``NAME.later.jsonl`` goes on to step 12."""
    Path("train.toml").write_text(TRAIN)
    for name, settings in STEPS.items():
        model, folder, log = name.split("-")[0], scratch / name, f"{name}.later.jsonl"
        Path(f"{name}.settings.toml").write_text(LOSS + settings)
        command = ["compile", f"{model}.onnx", "-o", f"{name}.step.onnx"]
        run(*command, "--config", f"{name}.settings.toml")
        write_pipeline(name, *command, "--config", f"{name}.settings.toml")
        command = ["train", f"{name}.step.onnx", "--config", "train.toml", "--device", "cpu"]
        command += ["--data", f"{model}.npz", "--eval-data", f"{model}.npz"]
        run(*command, "--checkpoint", folder, "--log", log)
        shutil.copy(folder / "checkpoint.safetensors", f"{name}.checkpoint.safetensors")
        shutil.copy(log, f"{name}.jsonl")
        run(*command, "--checkpoint", folder, "--log", log, "--steps", 12)


def write_conversions():
    for name, flags in CONVERSIONS.items():
        command = ["convert", "encoder.onnx", "-o", f"{name}.low.onnx", *flags]
        run(*command, "--save-plan", f"{name}.plan.json")
        write_pipeline(name, *command)
    plans = {}
    for case in sorted(CASES.iterdir()):
        ampc.convert(case / "model.onnx", data=case / "feeds.npz").save_plan("plan.json")
        plans[case.name] = json.loads(Path("plan.json").read_text())
    Path("plan.json").unlink()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(plan)}" for name, plan in plans.items())
    Path("plans_of_cases.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as temporary:
        text = json.dumps(describe(Path(temporary)), indent=1)
        Path("surface.json").write_text(re.sub(r"\n {3,}|\n  (?=\])", "", text) + "\n")
        write_models()
        write_steps(Path(temporary))
    write_conversions()
    Path("suite.toml").write_text(SUITE)
    run("regress", "suite.toml", "--update")
