"""A loss that is given as a second model, whose inputs name the first's outputs or are new."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ampc.autodiff.copying import Copies, copy_nodes
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import copy_model, fresh_name, keep_outputs, make_input
from ampc.graph.io.load import ModelSource, load_model
from ampc.graph.normalize import normalize
from ampc.graph.query import ancestors, graphs, name_of, nodes, reads, values, values_by_name
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.inference import infer_model
from ampc.graph.tensors import FLOATS, dtype_name
from ampc.support.errors import AmpcError, listing
from ampc.support.options.training import DEFAULT_LOSS
from ampc.training.losses import NOTES

_SOURCES = "ampc.sources"


def read_loss_model(source: ModelSource) -> ir.Model:
    """The model, cut down to its loss."""
    try:
        model = load_model(source)
    except AmpcError as error:
        raise AmpcError(f"the loss model cannot be read: {error}") from None
    graph = model.graph
    graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
    normalize(model)
    found = [value for value in graph.outputs if value.name == DEFAULT_LOSS] or list(graph.outputs)
    if len(found) != 1:
        raise AmpcError(
            f"a loss model needs one output, or one named {DEFAULT_LOSS!r}, and this has "
            f"{listing(map(name_of, found)) or 'none'}"
        )
    dims = dims_of(found[0]) or ()
    if found[0].dtype not in FLOATS or any(dim != 1 for dim in dims):
        raise AmpcError(
            f"the loss model's output {found[0].name!r} must be one float, and is "
            f"{_kind(found[0])}; reduce it to a mean"
        )
    keep_outputs(graph, found)
    return model


def outputs_read(loss: ir.Model, model: ir.Model) -> tuple[str, ...]:
    """The outputs of ``model`` that the loss reads. Its other inputs are fed."""
    interface = {name_of(value): value for value in (*model.graph.inputs, *model.graph.outputs)}
    taken = set(map(name_of, values(model.graph)))
    for wanted in loss.graph.inputs:
        if (given := interface.get(name_of(wanted))) is not None:
            _check_fit(given, wanted)
        elif wanted.name in taken:
            raise AmpcError(
                f"the loss model's input {wanted.name!r} has the name of a tensor inside the "
                "model; make that tensor an output to read it, or rename the input to feed it"
            )
    inputs, outputs = map(name_of, loss.graph.inputs), list(map(name_of, model.graph.outputs))
    if read := tuple(name for name in inputs if name in outputs):
        return read
    raise AmpcError(
        f"the loss model reads none of the model's outputs ({listing(outputs)}): "
        f"its inputs are {listing(map(name_of, loss.graph.inputs)) or 'none'}"
    )


def append_loss_model(model: ir.Model, loss: ir.Model) -> Tensor:
    """Its weights become constants. Returns its loss, which is now an output."""
    (result,) = graft(model, loss, {}).values()
    b = Builder(model, prefix="loss", notes=NOTES)
    output = b.output(b.wrap(result), DEFAULT_LOSS)
    infer_model(model)
    return output


def graft(model: ir.Model, loss: ir.Model, wiring: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
    """Copy in the nodes of ``loss``, which is at the model's opset, and return its outputs.

    Each input reads what ``wiring`` says, or else the value of its name, or else is a new input.
    """
    loss, named = copy_model(loss), values_by_name(model.graph) | dict(wiring)
    names = list(map(name_of, loss.graph.outputs))
    b = Builder(model, prefix="loss", notes=NOTES)
    for domain, version in loss.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    sizes = _named_sizes(loss, named)
    copies: Copies = {}
    for value in loss.graph.inputs:
        if value.name in named:
            copies[value] = b.wrap(named[name_of(value)]).cast(b.wrap(value).dtype).value
            continue
        dims = declared_dims(value)
        shape = dims and [sizes.get(dim) or dim for dim in dims]
        fed = copies[value] = b.input(name_of(value), b.wrap(value).dtype, shape).value
        fed.name = value.name  # even if a node has that name
    for graph in graphs(loss.graph):
        for value in list(graph.initializers.values()):
            value.name = fresh_name(model, f"loss/{value.name}")
    for node in nodes(loss.graph):
        for value in node.outputs:
            value.shape = None  # its symbols mean nothing in the other model
    copy_nodes(b, loss.graph, copies)
    return {
        n: copies.get(value) or value for n, value in zip(names, loss.graph.outputs, strict=True)
    }


def extract_loss(model: ir.Model, outputs: Iterable[str], given: Mapping[str, str]) -> ir.Model:
    """A loss model for ``outputs``, cut from ``model`` where it reads the forward model.

    ``given`` has, for each value that the forward model computes too, its name there.
    """
    loss = copy_model(model)
    named = values_by_name(loss.graph)
    results = [named[name] for name in outputs]
    members = ancestors(results, stop=lambda value: value.name in given)
    read = dict.fromkeys(
        [*results, *(v for node in loss.graph if node in members for v in reads(node))]
    )
    sources = {name_of(value): given[name_of(value)] for value in read if value.name in given}
    named |= {name: make_input(loss.graph, named[name]) for name in sources}
    keep_outputs(loss.graph, (named[name] for name in outputs))
    for value in values(loss.graph):
        if value.const_value is None and (dims := dims_of(value)) is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
    loss.metadata_props.clear()
    loss.metadata_props[_SOURCES] = json.dumps(sources)
    return loss


def sources_of(loss: ir.Model) -> dict[str, str]:
    """By the input of an extracted loss, the value of the forward model that it stands for."""
    sources: dict[str, str] = json.loads(loss.metadata_props[_SOURCES])
    return sources


def _named_sizes(loss: ir.Model, named: dict[str, ir.Value]) -> dict[object, Dim]:
    """What the loss model's names for sizes stand for, so that labels are held to them."""
    found: dict[object, Dim] = {}
    for value in loss.graph.inputs:
        given = dims_of(named.get(name_of(value))) or ()
        for name, dim in zip(declared_dims(value) or (), given, strict=False):
            if isinstance(name, str):
                found.setdefault(name, dim)
    return found


def _check_fit(given: ir.Value, wanted: ir.Value) -> None:
    has, needs = dims_of(given), dims_of(wanted)
    fits = given.dtype == wanted.dtype or {given.dtype, wanted.dtype} <= set(FLOATS)
    if has is not None and needs is not None:
        fixed = [pair for pair in zip(has, needs, strict=False) if set(map(type, pair)) == {int}]
        fits = fits and len(has) == len(needs) and all(a == b for a, b in fixed)
    if not fits:
        raise AmpcError(
            f"the loss model takes {wanted.name!r} as {_kind(wanted)}, "
            f"but the model's is {_kind(given)}"
        )


def _kind(value: ir.Value) -> str:
    dtype = "no tensor" if value.dtype is None else dtype_name(value.dtype)
    return f"{dtype} {list(dims_of(value) or ())}"
