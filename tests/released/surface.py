"""Describes the public surface of whichever ampc is installed, as JSON data."""

import contextlib
import inspect
import io
import json
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np

import ampc
from ampc.cli import main
from ampc.precision.rules import RULES

MODELS = Path(__file__).parents[2] / "models"
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z0-9-]*")

# What the manual says that the public functions return.
MEMBERS = {
    "result": "model report save save_plan save_report",
    "report": """dtype level target ops casts low_share weight_bytes original_weight_bytes
        fp32_causes unknown_ops check headroom warnings notes timings nodes error passed to_dict""",
    "node": "name op precision cause detail result",
    "comparison": "error passed first_overflow first_divergence notes to_dict",
    "amp": "minimize backward apply_gradients pipeline",
    "gradients": "model loss outputs save to_proto",
    "step": "model manifest state report save load to_proto gradient_graph update_graph",
    "manifest": """state loss found_inf loss_scale learning_rate parameters fingerprint counters
        statistics dtype level master_grad optimizer schedule exchange denominator objective
        at_inference model_id source frozen""",
    "parameter": "state offset shape low slots gradient",
    "trainer": """step evaluate parameters gradients diagnose save load export learning_rate
        schedule stop_update steps applied_steps loss_scale seed device emulated""",
    "outcome": "loss scaled_loss found_inf loss_scale learning_rate",
    "evaluation": "loss accuracy rows",
    "op_lists": "low fp32 gray fp32_nodes fp32_tensors only",
}


def run(*arguments):
    """What a command prints. It must succeed."""
    with (
        mock.patch.dict(os.environ, COLUMNS="300"),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        status = main([str(argument) for argument in arguments])
    assert status == 0, f"ampc {arguments} exits with {status}: {out.getvalue()}"
    return re.sub(r"\x1b\[[0-9;]*m", "", out.getvalue())


def signature(function):
    """Each parameter as [name, kind, default], or None for what is not called."""
    is_error = isinstance(function, type) and issubclass(function, BaseException)
    if is_error or not callable(function):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def returned():
    model, batch = MODELS / "mlp.onnx", dict(np.load(MODELS / "mlp.npz"))
    result, amp = ampc.convert(model, device="cpu"), ampc.decorate(ampc.optim.AdamW())
    step = amp.minimize(model, loss="cross_entropy:logits")
    trainer = ampc.Trainer(step, "cpu")
    return {
        "result": result,
        "report": result.report,
        "node": result.report.nodes[0],
        "comparison": ampc.check(model, result.model, device="cpu"),
        "amp": amp,
        "gradients": amp.backward(model, loss="cross_entropy:logits"),
        "step": step,
        "manifest": step.manifest,
        "parameter": step.manifest.parameters["fc1.weight"],
        "trainer": trainer,
        "outcome": trainer.step(batch),
        "evaluation": trainer.evaluate(batch),
        "op_lists": ampc.OpLists(),
    }


def json_keys(scratch):
    """The keys that ``--json`` prints, by command."""
    model, low, step = MODELS / "mlp.onnx", scratch / "low.onnx", scratch / "step.onnx"
    commands = [
        ("convert", model, "-o", low),
        ("check", model, low),
        ("explain", low),
        ("run-passes", model, "-o", low, "--passes", "cast"),
        ("compile", model, "-o", step, "--loss", "cross_entropy:logits"),
        ("train", step, "--data", MODELS / "mlp.npz", "--steps", 1),
        ("doctor",),
    ]
    return {command[0]: sorted(json.loads(run(*command, "--json"))) for command in commands}


def flags(*command):
    """Those that open a row of the help: a flag that is only mentioned there does not count."""
    rows = re.findall(r"^\W*?(-[^A-Z<]*)", run(*command, "--help"), re.MULTILINE)
    return sorted({flag for row in rows for flag in FLAG.findall(row.partition("\n")[0])})


def describe(scratch):
    calls = {f"ampc.{name}": getattr(ampc, name) for name in ampc.__all__}
    calls |= {f"ampc.optim.{name}": getattr(ampc.optim, name) for name in ampc.optim.__all__}
    for kind, item in returned().items():
        present = [name for name in MEMBERS[kind].split() if hasattr(item, name)]
        calls |= {f"{kind}.{name}": getattr(item, name) for name in present}
    commands = re.findall(r"^\W{1,3}([a-z][a-z-]+) ", run("--help").split("Commands")[1], re.M)
    passes = json.loads(run("run-passes", "--list", "--json"))["passes"]
    return {
        "names": {name: signature(item) for name, item in calls.items()},
        "flags": {"ampc": flags()} | {command: flags(command) for command in commands},
        "json": json_keys(scratch),
        "passes": {found["name"]: sorted(found["options"]) for found in passes},
        "rules": {"safety": sorted(RULES)},
    }
