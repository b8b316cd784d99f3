"""An automatic mixed precision compiler for ONNX.

The names in ``__all__`` are the public interface. Each is imported on first use, so that the
command line starts without loading onnx.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ampc import optim
    from ampc.api.check import check
    from ampc.api.convert import convert
    from ampc.api.decorate import decorate
    from ampc.api.extend import graphsurgeon_pass, ir_pass, safety_rule
    from ampc.api.pipelines import run_passes
    from ampc.api.rewrites import rewrite_rule
    from ampc.api.trainer import Trainer
    from ampc.autodiff import gradient_rule
    from ampc.graph.query import find_true_post_op, find_true_prev_op
    from ampc.precision.op_lists import OpLists
    from ampc.support.errors import AmpcError, AmpcWarning
    from ampc.support.options.lora import LoRA

_HOMES = {
    "AmpcError": "support.errors",
    "AmpcWarning": "support.errors",
    "LoRA": "support.options.lora",
    "OpLists": "precision.op_lists",
    "Trainer": "api.trainer",
    "check": "api.check",
    "convert": "api.convert",
    "decorate": "api.decorate",
    "find_true_post_op": "graph.query",
    "find_true_prev_op": "graph.query",
    "gradient_rule": "autodiff",
    "graphsurgeon_pass": "api.extend",
    "ir_pass": "api.extend",
    "rewrite_rule": "api.rewrites",
    "run_passes": "api.pipelines",
    "safety_rule": "api.extend",
}

__all__ = [
    "AmpcError", "AmpcWarning", "LoRA", "OpLists", "Trainer", "check", "convert", "decorate",
    "find_true_post_op", "find_true_prev_op", "gradient_rule", "graphsurgeon_pass", "ir_pass",
    "optim", "rewrite_rule", "run_passes", "safety_rule",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("ampc.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'ampc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ampc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
