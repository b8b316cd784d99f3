"""A provider's kernel registry, as ``make tables`` writes it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ampc.graph.schemas import Signature


@dataclass(frozen=True, eq=False)
class KernelTable:
    ops: Mapping[str, list[Any]]
    """Per op, a list of ``[since, until, {type variable: float types}]``."""
    runtime_version: str
    """Of the runtime that it was read from."""

    @classmethod
    def of_package(cls, package: str) -> KernelTable:
        text = resources.files(package).joinpath("kernels.json").read_text(encoding="utf-8")
        table = json.loads(text)
        return cls(table["ops"], table.get("onnxruntime") or table["tensorrt_rtx"])

    @property
    def newest_opset(self) -> int:
        standard = (kernels for op, kernels in self.ops.items() if "." not in op)
        return int(max(since for kernels in standard for since, _, _ in kernels))

    def has(self, op: str, signature: Signature, types: Mapping[str, str]) -> bool:
        for since, until, allowed in self.ops.get(op, ()):
            # A kernel with an open end matches only the version of the op that it names.
            if not since <= signature.since <= (until or since):
                continue
            named = [variable for variable in types if variable in allowed]
            if (named or not types) and all(types[v] in allowed[v] for v in named):
                return True
        return False
