"""Stored weights: giving them values, and bringing them into the main graph."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.arrays import read_arrays
from ampc.graph.normalize import lift_constant
from ampc.graph.query import name_of, values
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import FLOATS, Array, convert_array, dtype_name
from ampc.support.errors import AmpcError, listing
from ampc.support.files import PathLike, existing_file
from ampc.training.importers.origins import Form, Origin
from ampc.training.importers.ort_checkpoint import (
    external_data_path,
    is_ort_checkpoint,
    read_ort_checkpoint,
)

Weights = Mapping[str, Any] | PathLike

_USUAL_PREFIXES = {"param", "params", "parameter", "parameters", "weights", "model", "module"}


def stored_values(model: ir.Model) -> dict[str, ir.Value]:
    """Initializers and the results of Constant nodes, in all scopes, that can be moved."""
    return {
        name_of(value): value
        for value in values(model.graph)
        if value.const_value is not None
        and (not value.is_graph_output() or (value.graph is model.graph and not value.producer()))
    }


def hoist(model: ir.Model, value: ir.Value) -> ir.Value:
    """Make a stored value an initializer of the main graph, and return that."""
    name, node = name_of(value), value.producer()
    if node is not None:
        lift_constant(node, model.graph)
    elif value.graph is not None and value.graph is not model.graph:
        del value.graph.initializers[name]
        model.graph.register_initializer(value)
    return model.graph.initializers[name]


def store(model: ir.Model, value: ir.Value, array: Array) -> None:
    """Give an input or a stored value this content."""
    held = value if value.const_value is None else hoist(model, value)
    held.const_value = ir.Tensor(array, name=held.name)
    held.shape = ir.Shape(array.shape)
    model.graph.register_initializer(held)


def read_weights(weights: Weights) -> tuple[Mapping[str, Any], list[Path]]:
    """The arrays, and the files that they came from."""
    if isinstance(weights, Mapping):
        return weights, []
    if not isinstance(weights, str | os.PathLike):
        raise AmpcError(f"weights must be a dict or a file, not {type(weights).__name__}")
    path = Path(weights)
    if not path.is_dir() and is_ort_checkpoint(existing_file(path, "weights")):
        return read_ort_checkpoint(path), [path.resolve(), external_data_path(path).resolve()]
    return read_arrays(path, "weights"), [path.resolve()]


def apply_weights(
    model: ir.Model,
    arrays: Mapping[str, Any],
    origins: Mapping[str, Origin],
    warn: Callable[[str], None],
) -> None:
    """Store each array in the input or the weight of its name, or of its module path. Under a
    path it has the module's layout, which the export may have transposed."""
    targets = {name_of(value): value for value in model.graph.inputs} | stored_values(model)
    aliases = {name: origins[name].aliases if name in origins else () for name in targets}
    known = dict.fromkeys(label for name in targets for label in (name, *aliases[name]))
    keys = [key for key in arrays if isinstance(key, str)]
    prefix = _prefix(keys, known)
    given = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
    if not given.keys() & known.keys():
        raise AmpcError(
            f"the weights ({listing(keys) or 'none'}) name no input or weight of the model, "
            f"which has {listing(targets)}"
        )
    if unknown := [key for name, key in given.items() if name not in known]:
        warn(f"the model has no input or weight named {listing(unknown)}")
    unplaced = []
    for name, value in targets.items():
        if name in given:
            array = _array(arrays[given[name]], value)
            has_path = name in origins and name in origins[name].paths
            store(model, value, _conformed(_with_axes(array, value) if has_path else array, value))
        elif found := [given[alias] for alias in aliases[name] if alias in given]:
            origin = origins[name]
            if origin.form in (Form.SAME, Form.TRANSPOSED) and given.keys() & set(origin.paths):
                array = _array(arrays[found[0]], value)
                array = array.T if origin.form is Form.TRANSPOSED else _with_axes(array, value)
                store(model, value, _conformed(array, value))
            else:
                unplaced += found
    if unplaced:
        warn(
            f"the weights {listing(dict.fromkeys(unplaced))} were not loaded, since the export "
            "holds them in another form; export with optimize=False or, with dynamo=False, "
            "do_constant_folding=False"
        )


def _with_axes(array: Array, value: ir.Value) -> Array:
    """Exporters add and drop axes of size one."""
    dims = static_dims(value)
    fits = dims is not None and [size for size in dims if size != 1] == [*np.squeeze(array).shape]
    return array.reshape(dims or ()) if fits else array


def _prefix(keys: Collection[str], names: Collection[str]) -> str:
    """What stands before the model's names in ``keys``, such as ``param/``."""
    matches: dict[str, int] = defaultdict(int)
    for key in keys:
        for cut in (0, *(index + 1 for index, letter in enumerate(key) if letter in "/.")):
            if key[cut:] in names:
                matches[key[:cut]] += 1
                break
    usual = [prefix for prefix in matches if prefix[:-1].lower() in _USUAL_PREFIXES]
    choices = usual if usual and "" not in matches else list(matches)
    most = max((matches[prefix] for prefix in choices), default=0)
    best = [prefix for prefix in choices if matches[prefix] == most]
    if len(best) > 1 and "" not in best:
        raise AmpcError(f"the weights hold the model's names under each of {listing(best)}")
    return min(best, default="")


def _array(data: Any, value: ir.Value) -> Array:
    try:
        return np.asarray(data)
    except (ValueError, TypeError, RuntimeError):
        raise AmpcError(f"the weight {value.name!r} is not an array") from None


def _conformed(array: Array, value: ir.Value) -> Array:
    dims, dtype = dims_of(value), value.dtype
    if dims is not None and (
        len(dims) != array.ndim
        or any(isinstance(d, int) and d != n for d, n in zip(dims, array.shape, strict=True))
    ):
        raise AmpcError(
            f"the weight {value.name!r} has shape {list(array.shape)}, "
            f"and the model needs {list(dims)}"
        )
    assert dtype is not None
    if not np.can_cast(array.dtype, np.float64 if dtype in FLOATS else dtype.numpy(), "same_kind"):
        raise AmpcError(
            f"the weight {value.name!r} is {array.dtype}, and the model needs {dtype_name(dtype)}"
        )
    return np.array(convert_array(array, dtype), order="C")  # a copy: the caller's may change
