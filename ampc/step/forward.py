"""The model that a step was compiled from, kept in the step without its weights, for export."""

from __future__ import annotations

import base64
import binascii
import hashlib
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ampc.graph.edit import copy_model
from ampc.graph.io.protos import to_ir
from ampc.graph.io.save import to_proto
from ampc.graph.query import nodes, op_name
from ampc.graph.tensors import FLOAT, LOW, SMALL, detached, retyped
from ampc.step.manifest import Frozen
from ampc.step.state_file import raw_bytes
from ampc.support.errors import AmpcError, one_line

METADATA_KEY = "ampc.forward"
LOSS_KEY = "ampc.loss"
"""Holds, packed likewise, the fp32 nodes that lead from the forward model to the loss."""

_EMBEDDED_BYTES = 64 * 2**20


def digest(tensor: Any) -> str:
    hashed = hashlib.sha256(f"{tensor.dtype.name}{tensor.shape.numpy()}".encode())
    hashed.update(raw_bytes(tensor))
    return hashed.hexdigest()[:32]


def forms_by_digest(tensor: Any) -> dict[str, Any]:
    """``tensor``, and its fp32 form if it is in 16 bits: a model that comes so is widened."""
    forms = [tensor, retyped(tensor, FLOAT)] if tensor.dtype in LOW else [tensor]
    return {digest(form): form for form in forms}


def large_weights(model: ir.Model, besides: Collection[str]) -> dict[str, Any]:
    return {
        name: tensor
        for name, value in model.graph.initializers.items()
        if name not in besides
        and (tensor := value.const_value) is not None
        and tensor.size > SMALL
        and tensor.dtype != ir.DataType.STRING
    }


def identity(model: ir.Model, changing: Collection[str], digests: Mapping[str, str]) -> str:
    """Equal for two compilations of one model, whatever their settings and starting values."""
    weights = model.graph.initializers
    shapes = sorted((name, str(weights[name].shape)) for name in changing if name in weights)
    return identity_of([op_name(node) for node in nodes(model.graph)], shapes, digests)


def identity_of(ops: list[str], shapes: list[tuple[str, str]], digests: Mapping[str, str]) -> str:
    return hashlib.sha256(repr((ops, shapes, sorted(digests.items()))).encode()).hexdigest()[:32]


def locate(
    originals: Mapping[str, Any], digests: Mapping[str, str], step: ir.Model
) -> dict[str, Frozen]:
    """Which weights the stored forward model can leave out, and where ``step`` holds them.

    Those that the step has no use for stay in the forward model, unless they are very large.
    """
    held = {
        name
        for name, value in step.graph.initializers.items()
        if name in originals and value.shape == originals[name].shape
    }
    unheld_bytes = sum(tensor.nbytes for name, tensor in originals.items() if name not in held)
    return {
        name: Frozen(name if name in held else None, digests[name])
        for name in originals
        if name in held or unheld_bytes > _EMBEDDED_BYTES
    }


def pack(model: ir.Model, without: Collection[str]) -> str:
    """``model`` as text, with the initializers named in ``without`` emptied."""
    hollow = copy_model(model)
    for name, value in hollow.graph.initializers.items():
        if name in without and (tensor := value.const_value) is not None:
            header = onnx.TensorProto(data_type=tensor.dtype, dims=[0])
            value.const_value = ir.serde.TensorProtoTensor(header)
    proto = to_proto(hollow)
    for initializer in proto.graph.initializer:
        if initializer.name in without:
            original = model.graph.initializers[initializer.name].const_value
            assert original is not None
            initializer.dims[:] = original.shape.numpy()
    return base64.b64encode(zlib.compress(proto.SerializeToString())).decode()


def unpack(text: str) -> ir.Model:
    """The inverse of ``pack``. Emptied initializers have a type and a shape, and no data."""
    try:
        return to_ir(onnx.ModelProto.FromString(zlib.decompress(base64.b64decode(text))))
    except (binascii.Error, zlib.error, DecodeError) as error:
        raise AmpcError(f"the step's forward model is damaged: {one_line(error)}") from None


def fill(model: ir.Model, weights: Mapping[str, Any]) -> None:
    """Give ``ir`` tensors to those initializers of an unpacked model that ``weights`` names."""
    for name, value in model.graph.initializers.items():
        if name in weights:
            value.const_value = detached(weights[name])
            value.const_value.name = name
