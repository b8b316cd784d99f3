"""How much memory a run of a graph takes."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, op_name, reads, results
from ampc.graph.shapes.seen import Sizes


def byte_count(value: ir.Value, sizes: Sizes) -> int:
    dtype = element_type(value)
    bits = 0 if dtype is None or dtype == ir.DataType.STRING else dtype.bitwidth
    return bits * sizes.elements(value) // 8


def working_bytes(graph: ir.Graph, sizes: Sizes, placed: Collection[ir.Value] = ()) -> int:
    """The most that results hold at once, if each is freed after its last reader.

    Those in ``placed`` have memory of their own. What subgraphs hold inside is not counted.
    """
    owner: dict[ir.Value, ir.Value] = {}
    last_read: dict[ir.Value, int] = {}
    for index, node in enumerate(graph):
        for value in reads(node) if op_name(node) not in ops.SHAPE_READERS else ():
            last_read[owner.get(value, value)] = index
        if _is_view(node) and (source := node.inputs[0]) is not None:
            owner[node.outputs[0]] = owner.get(source, source)
    change = [0] * (len(graph) + 1)
    for index, node in enumerate(graph):
        for value in results(node):
            if value in last_read and value not in placed:
                change[index] += byte_count(value, sizes)
                change[last_read[value] + 1] -= byte_count(value, sizes)
    return max(itertools.accumulate(change))


def _is_view(node: ir.Node) -> bool:
    """A runtime folds a Transpose of a matrix into the products that read it."""
    if op_name(node) == "Transpose" and (order := attribute(node, "perm")):
        is_of_matrices = list(order[:-2]) == list(range(len(order) - 2))
        readers = node.outputs[0].consumers()
        return is_of_matrices and all(op_name(reader) in ("MatMul", "Gemm") for reader in readers)
    return op_name(node) in ops.VIEWS
