"""Regenerate the table of the ops and types that TensorRT builds.

    make tables

TensorRT has no registry to read, so a model of one node is built for each op and float type. An op
that the parser knows and that has no probe is listed in fp32 alone.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ampc.graph.builder import Builder
from ampc.graph.query import op_name
from ampc.graph.schemas import signature, signature_of, type_name
from ampc.graph.tensors import BOOL, FLOAT, FLOATS, INT64, LOW_TYPES
from ampc.runtime.kernel_check.probes import PROBES, Drawn, N, Probe
from tests import engines

TABLE = Path(__file__).parent.parent / "ampc/targets/tensorrt/kernels.json"
FIRST_OPSET, LAST_OPSET = 1, 99  # one importer serves all versions of an op
TYPES = (FLOAT, *LOW_TYPES.values())

_X, _IMAGE, _CHANNEL, _HEADS = Drawn((8, 8)), Drawn((2, 8, 6, 6)), Drawn((8,)), Drawn((2, 2, 8, 16))
MORE_PROBES = [
    Probe("Attention", [_HEADS, _HEADS, _HEADS, Drawn((2, 1, 8, 8))], opset=23),
    Probe("GroupNormalization", [_IMAGE, _CHANNEL, _CHANNEL], {"num_groups": 2}),
    Probe("GridSample", [_IMAGE, Drawn((2, 4, 4, 2))]),
    Probe("LRN", [_IMAGE], {"size": 3}),
    Probe("LpPool", [_IMAGE], {"kernel_shape": [2, 2]}),
    Probe("ReverseSequence", [_X, np.full(8, 3)]),
    Probe("Swish", [_X], opset=24),
    *(Probe(op, [_X]) for op in ("Hardmax", "NonZero", "Shape", "Size")),
    *(Probe(op, [_IMAGE]) for op in ("GlobalLpPool", "MeanVarianceNormalization")),
]


def of_one_node(dtype: ir.DataType) -> Iterator[ir.Model]:
    # The parser ignores domains, and takes some of ONNX Runtime's ops for the standard's.
    standard = (probe for probe in PROBES if "." not in probe.op)
    for probe in (*standard, *MORE_PROBES):
        yield replace(probe, operands=list(map(_sized, probe.operands))).model(dtype)


def _sized(item: Any) -> Any:
    is_drawn = isinstance(item, Drawn)
    return Drawn(tuple(16 if dim == N else dim for dim in item.shape)) if is_drawn else item


def of_other_forms(dtype: ir.DataType) -> Iterator[ir.Model]:
    """Models whose last node has subgraphs, or takes its type from an attribute."""

    def choice(b: Builder, x: Any) -> Any:
        then, otherwise = b.nested("then"), b.nested("else")
        then.output(then.Neg(x))
        otherwise.output(otherwise.Abs(x))
        return b.If(b.input("flag", BOOL, []), then_branch=then.graph, else_branch=otherwise.graph)

    def loop(b: Builder, x: Any) -> Any:
        body = b.nested("body")
        body.input("turn", INT64, [])
        body.output(body.input("go", BOOL, []))
        body.output(-body.input("carried", dtype, [8, 8]))
        return b.Loop(np.array(3), np.array(True), x, body=body.graph)

    def scan(b: Builder, x: Any) -> Any:
        body = b.nested("body")
        body.output(body.input("total", dtype, [8]) + body.input("row", dtype, [8]))
        return b.Scan(b.input("start", dtype, [8]), x, body=body.graph, num_scan_inputs=1)

    def filled(b: Builder, x: Any) -> Any:
        return b.ConstantOfShape(b.Shape(x), value=ir.tensor(np.ones(1, dtype.numpy())))

    def cast_from(source: ir.DataType) -> Any:
        return lambda b, _: b.Cast(b.input("source", source, [8]), to=int(dtype))

    for build in (choice, loop, scan, filled, *map(cast_from, TYPES)):
        model = ir.Model(
            ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="g"), ir_version=10
        )
        b = Builder(model)
        b.output(build(b, b.input("x", dtype, [8, 8])))
        yield model


def types_of(model: ir.Model) -> dict[str, list[str]]:
    """The float types of the last node's type variables."""
    node = model.graph[-1]
    found = signature_of(node, model.opset_imports)
    pairs = [(found.input_variable(index), value) for index, value in enumerate(node.inputs)]
    pairs += [(found.output_variable(index), value) for index, value in enumerate(node.outputs)]
    floats = {variable: value for variable, value in pairs if value and value.dtype in FLOATS}
    return {variable: [type_name(value.type)] for variable, value in sorted(floats.items())}


def table() -> dict[str, list[Any]]:
    built, probed = defaultdict(list), set()
    for dtype in TYPES:
        for model in (*of_one_node(dtype), *of_other_forms(dtype)):
            op, entry = op_name(model.graph[-1]), [FIRST_OPSET, LAST_OPSET, types_of(model)]
            probed.add(op)
            if entry not in built[op] and engines.refusal(ir.to_proto(model)) is None:
                built[op].append(entry)
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    for op in filter(engines.knows, standard - probed):
        allowed = signature("", op, onnx.defs.onnx_opset_version()).allowed
        wide = {v: ["tensor(float)"] for v in sorted(allowed) if "tensor(float)" in allowed[v]}
        built[op].append([FIRST_OPSET, LAST_OPSET, wide])
    return {op: entries for op, entries in built.items() if entries}


def main() -> None:
    ops = table()
    lines = (f"{json.dumps(op)}:{json.dumps(ops[op], separators=(',', ':'))}" for op in sorted(ops))
    text = f'{{"tensorrt_rtx":"{engines.version()}","ops":{{\n' + ",\n".join(lines) + "\n}}\n"
    (Path(sys.argv[1]) if len(sys.argv) > 1 else TABLE).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
