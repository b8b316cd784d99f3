"""How the converter grows with the number of nodes and the size of the weights."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import AMPC, Bench, Run
from benchmarks.results import Result, Target, joined

NODE_COUNTS = (10_000, 100_000)
GIGABYTES = (1, 4)
SIDE = 4096  # a square of fp32 is then 64 MiB


def save(nodes: list[onnx.NodeProto], weights: list[TensorProto], width: int, path: Path) -> None:
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name in (nodes[0].input[0], nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    path.write_bytes(model.SerializeToString())


def write_deep_model(count: int, path: Path) -> None:
    """Residual blocks of MatMul, Add, Relu and Add, each with small weights of its own."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(count // 4):
        for name, shape in ((f"w{i}", (8, 8)), (f"b{i}", (8,))):
            weights.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f"), name))
        nodes += [
            helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"], f"matmul{i}"),
            helper.make_node("Add", [f"p{i}", f"b{i}"], [f"h{i}"], f"bias{i}"),
            helper.make_node("Relu", [f"h{i}"], [f"a{i}"], f"relu{i}"),
            helper.make_node("Add", [f"a{i}", f"x{i}"], [f"x{i + 1}"], f"skip{i}"),
        ]
    save(nodes, weights, 8, path)


def write_heavy_model(gigabytes: int, path: Path) -> None:
    """A chain of MatMuls, with their weights in external data."""
    base = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32) / SIDE**0.5
    data, nodes, weights = path.with_suffix(".data"), [], []
    with data.open("wb") as stream:
        for i in range(gigabytes * 2**30 // base.nbytes):
            tensor = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=base.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": stream.tell(), "length": base.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(np.roll(base, i, axis=0).data)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"], f"fc{i}"))
    save(nodes, weights, SIDE, path)


def heavy_imports_of_help() -> list[str]:
    command = [sys.executable, "-X", "importtime", AMPC, "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    return sorted(imported & {"onnx", "onnxruntime"})


def measure(bench: Bench) -> Result:
    ours: dict[int, Run] = {}
    theirs: dict[int, Run] = {}
    heavy: dict[str, Run] = {}
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        model, out = Path(scratch, "model.onnx"), Path(scratch, "out.onnx")
        convert = [AMPC, "convert", model, "-o", out, "--no-probe"]
        for count in NODE_COUNTS:
            write_deep_model(count, model)
            commands = (convert, bench.peer("peers", "ort", model, out))
            ours[count], theirs[count] = bench.in_turns(commands, lambda run: run.cpu_s)
        for gigabytes in GIGABYTES:
            write_heavy_model(gigabytes, model)
            heavy[f"{gigabytes} GiB"] = bench.run(convert)

    def cells(run: Run) -> list[str]:
        return [joined([run.cpu_s], ".1f"), joined([run.peak_mb], ".0f")]

    result = Result()
    rows = [[f"{n:,} nodes", *cells(ours[n]), *cells(theirs[n])] for n in NODE_COUNTS]
    rows += [[f"{size} of external data", *cells(run), "", ""] for size, run in heavy.items()]
    result.table(("Input", "ampc, CPU s", "ampc, peak MB", "ORT, CPU s", "ORT, peak MB"), rows)
    small, large = NODE_COUNTS
    peaks = {size: run.peak_mb for size, run in heavy.items()}
    result.at_most("Peak MB with external data", 500, peaks, ".0f")
    time = ours[large].cpu_s
    result.at_most(f"Time for {large:,} nodes / for {small:,}", 12, time / ours[small].cpu_s, ".1f")
    result.at_most(f"Time for {large:,} nodes / ORT's", 2, time / theirs[large].cpu_s, ".2f")
    loaded = heavy_imports_of_help()
    what = "Which of onnx and onnxruntime `ampc --help` imports"
    result.targets.append(Target(what, "neither", " and ".join(loaded) or "neither", not loaded))
    return result
