"""Turning whatever a user calls a model into a private working copy."""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ampc.graph.io import wire
from ampc.graph.io.protos import LEFTOVER_NOTES, proto_graphs, to_ir
from ampc.graph.query import graphs
from ampc.graph.shapes.declared import DECLARED
from ampc.graph.tensors import SMALL, WeightFile, detached
from ampc.graph.verify import MAX_NESTING, check_limits
from ampc.support.errors import AmpcError, one_line
from ampc.support.files import existing_file

ModelSource = Any
"""A path, a ``ModelProto``, an ``ir.Model`` or a GraphSurgeon ``Graph``."""

SOURCES = "ampc.sources"
"""Key in ``model.meta``: the files that the model came from, which no output may replace."""
HAD_EXTERNAL_DATA = "ampc.external"

_STREAM_ABOVE = 16 * 2**20

# onnx-ir logs what it finds wrong and carries on; the verifier reports the same as errors.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)


def load_model(source: ModelSource) -> ir.Model:
    """A model that passes may change without touching ``source``."""
    if isinstance(source, str | os.PathLike):
        return _from_file(existing_file(source, "model"))
    if isinstance(source, ir.Model):
        return _adopt(_clone(source), _Weights(Path()))
    if type(source).__module__.startswith("onnx_graphsurgeon"):
        source = export_graphsurgeon(source)
    if isinstance(source, onnx.ModelProto):
        return _adopt(_deserialize(source, "the model"), _Weights(Path()))
    raise AmpcError(
        "a model is a path, an onnx.ModelProto, an onnx_ir.Model or a GraphSurgeon Graph, "
        f"not {type(source).__name__}"
    )


def export_graphsurgeon(graph: Any) -> onnx.ModelProto:
    import onnx_graphsurgeon as gs

    try:
        proto: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    except Exception as error:
        raise AmpcError(f"GraphSurgeon cannot export the graph: {one_line(error)}") from error
    return proto


def _clone(model: ir.Model) -> ir.Model:
    try:
        clone = model.clone()
    except Exception:  # cloning needs sorted nodes
        clone = to_ir(ir.serde.serialize_model(model))
        for graph, original in zip(graphs(clone.graph), graphs(model.graph), strict=True):
            for name, value in graph.initializers.items():
                value.const_value = original.initializers[name].const_value
    kept = (SOURCES, HAD_EXTERNAL_DATA, DECLARED, LEFTOVER_NOTES)
    clone.meta.update({key: model.meta[key] for key in kept if key in model.meta})
    return clone


def _from_file(path: Path) -> ir.Model:
    proto = onnx.ModelProto()
    extents: dict[int, wire.Extent] = {}
    try:
        if path.stat().st_size <= _STREAM_ABOVE:
            proto.ParseFromString(path.read_bytes())
        else:
            with path.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
                skeleton, extents = wire.without_weights(data)
            proto.ParseFromString(skeleton)
    except (DecodeError, ValueError, IndexError):
        raise AmpcError(f"{path} {_diagnose(path)}") from None
    model = _deserialize(proto, str(path))
    file = WeightFile(path) if extents else None
    for index, (offset, length) in extents.items():
        value = model.graph.initializers[proto.graph.initializer[index].name]
        assert file is not None
        _check_length(value.const_value, length)
        value.const_value = file.tensor(offset, value.const_value)
    model.meta[SOURCES] = (path.resolve(),)
    return _adopt(model, _Weights(path.parent, path.resolve().parent))


def _diagnose(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself; run 'git lfs pull'"
    with (
        contextlib.suppress(ValueError, IndexError),
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if wire.nests_deeper(data, MAX_NESTING):  # protobuf has a limit of its own, a little higher
            return f"nests its graphs deeper than the limit of {MAX_NESTING}"
    if start.startswith(b"\x08"):  # the IR version, with which every model begins
        return "is truncated or damaged: it is not a whole ONNX model"
    return "is not an ONNX model"


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.HasField("graph") or not proto.graph.output:
        raise AmpcError(f"{label} is not a whole ONNX model: it has no graph with outputs")
    if not proto.opset_import:
        raise AmpcError(f"{label} is truncated or not an ONNX model: it imports no opset")
    if proto.training_info:
        raise AmpcError(
            f"{label} has training_info, which ONNX Runtime cannot run and ampc would lose; "
            "remove it, and let 'ampc compile' build the training step"
        )
    found = [(len(graph.node), depth) for graph, depth in proto_graphs(proto.graph)]
    check_limits(sum(count for count, _ in found), max(depth for _, depth in found))
    try:
        return to_ir(proto)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise AmpcError(f"{label} is not a valid ONNX model: {one_line(cause)}") from error


class _Weights:
    """Finds external data, and refuses what is missing, short or outside the model's folder."""

    def __init__(self, folder: Path, real_folder: Path | None = None) -> None:
        self.folder = folder
        # Download caches link a model and its data into one store, so that store is allowed too.
        self.real_folder = real_folder or folder.resolve()
        self.files: dict[tuple[str, str], WeightFile] = {}

    def tensor(self, tensor: ir.ExternalTensor) -> Any:
        key = (os.fspath(tensor.base_dir), os.fspath(tensor.location))
        if key not in self.files:
            self.files[key] = self._open(Path(key[0]) if key[0] else self.folder, key[1])
        file, offset = self.files[key], tensor.offset or 0
        _check_length(tensor, tensor.length or tensor.nbytes)
        if offset < 0 or offset + tensor.nbytes > file.size:
            raise AmpcError(
                f"external data {file.path} is too short: {tensor.name!r} needs bytes "
                f"{offset} to {offset + tensor.nbytes}, and it has {file.size}"
            )
        return file.tensor(offset, tensor)

    def _open(self, folder: Path, location: str) -> WeightFile:
        path = folder / location
        written = PureWindowsPath(location)  # reads both kinds of separator
        homes = (folder.resolve(), self.real_folder)
        if (
            "\0" in location
            or written.anchor
            or ".." in written.parts
            or not any(path.resolve().is_relative_to(home) for home in homes)
        ):
            raise AmpcError(f"external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise AmpcError(
                f"external data {path} is missing; keep it beside the model, "
                "and pass the model by path"
            )
        return WeightFile(path)


def _check_length(tensor: Any, length: int) -> None:
    if length != tensor.nbytes:
        raise AmpcError(
            f"tensor {tensor.name!r} holds {length} bytes, but its shape needs {tensor.nbytes}"
        )


def _adopt(model: ir.Model, weights: _Weights) -> ir.Model:
    def own(tensor: Any) -> Any:
        is_inline = type(tensor) is ir.serde.TensorProtoTensor
        if not is_inline and isinstance(tensor, ir.ExternalTensor):
            tensor = weights.tensor(tensor)
        try:
            copy = detached(tensor)
            if is_inline and copy.size > SMALL:
                copy.numpy()  # a short tensor is refused now, not halfway through saving
            return copy
        except (ValueError, TypeError, AssertionError) as error:
            raise AmpcError(f"tensor {tensor.name!r} is damaged: {one_line(error)}") from None

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in graphs(root):
            for value in graph.initializers.data.values():
                if value.const_value is not None:
                    value.const_value = own(value.const_value)
            for node in graph:
                for name, attribute in list(node.attributes.data.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, own(attribute.value))
    if weights.files:
        model.meta[HAD_EXTERNAL_DATA] = True
    paths = (file.path.resolve() for file in weights.files.values())
    model.meta[SOURCES] = (*model.meta.get(SOURCES, ()), *paths)
    return model
