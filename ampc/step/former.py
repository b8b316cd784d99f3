"""A model as ampc 0.1.0 saw it, which is how that release's checkpoints identify it.

That release read nothing that the exporter recorded, so it may have trained other tensors.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.query import name_of, op_name
from ampc.graph.tensors import FLOAT
from ampc.step import forward
from ampc.step.step import Step
from ampc.support.errors import AmpcError, one_line

METADATA_KEY = "ampc.former"


@dataclass(frozen=True)
class Former:
    ops: list[tuple[str, str]]
    """Each node's op, with the name of what it holds if it is a Constant that could be trained."""
    added: dict[str, str | None]
    """The tensors that were not there, each with the one that it was merged into, if any."""
    removed: dict[str, str]
    """The digests of the large weights that are now computed from others."""

    def pack(self) -> str:
        return base64.b64encode(
            zlib.compress(json.dumps(dataclasses.asdict(self)).encode())
        ).decode()

    def model_id(self, step: Step, changing: Mapping[str, ir.Shape]) -> str:
        """What ``step.manifest.model_id`` was, with these tensors as parameters and statistics."""
        manifest = step.manifest
        digests = {name: frozen.digest for name, frozen in manifest.frozen.items()} | self.removed
        given = forward.unpack(step.model.metadata_props[forward.METADATA_KEY])
        for name, tensor in forward.large_weights(given, {*digests, *changing}).items():
            if (parameter := manifest.parameters.get(name)) is not None:
                tensor = ir.Tensor(parameter.view(step.state[parameter.state].numpy()))
            elif name in manifest.statistics:
                tensor = step.state[manifest.statistics[name]]
            digests[name] = forward.digest(tensor)
        return forward.identity_of(
            [op for op, held in self.ops if held not in changing],
            sorted((name, str(shape)) for name, shape in changing.items()),
            {
                n: digest
                for n, digest in digests.items()
                if n not in changing and n not in self.added
            },
        )


def described(node: ir.Node) -> tuple[str, str]:
    """A node's entry in ``Former.ops``."""
    is_weight = op_name(node) == "Constant" and node.outputs[0].dtype == FLOAT
    return op_name(node), name_of(node.outputs[0]) if is_weight else ""


def read(step: Step) -> Former | None:
    if (text := step.model.metadata_props.get(METADATA_KEY)) is None:
        return None
    try:
        return Former(**json.loads(zlib.decompress(base64.b64decode(text))))
    except (ValueError, TypeError, zlib.error) as error:
        raise AmpcError(f"the step's {METADATA_KEY!r} is damaged: {one_line(error)}") from None
