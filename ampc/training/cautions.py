"""The mistakes that show in a choice of parameters, and the guesses that went into it."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import ancestors, attribute, name_of, op_name, operands
from ampc.support.errors import listing
from ampc.support.options.training import ChooseParameters
from ampc.training.constants import is_named_as_layers_are, is_sinusoid_table
from ampc.training.importers import roles, torch_script
from ampc.training.importers.origins import (
    KEEP_BATCH_NORM,
    Form,
    Kind,
    Origin,
    content,
    is_vector,
    leaf_of,
    shape_of,
)
from ampc.training.parameters import uses

Say = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    trained: dict[str, ir.Value]
    frozen: list[str]
    """The weights that would be trained by default, and are not."""
    constants: dict[str, str]
    """The other tensors that a gradient reaches, and why each is no weight."""


def _matches(globs: Iterable[str], labels: Sequence[str]) -> bool:
    return any(glob == name or fnmatch.fnmatchcase(name, glob) for glob in globs for name in labels)


def warn_of_lone_biases(
    weights_by_bias: Mapping[str, str],
    aliases: Mapping[str, Sequence[str]],
    options: ChooseParameters,
    warn: Say,
) -> None:
    """A glob for a module misses a weight that was renamed without a trace."""
    for setting, globs in (("train", options.train), ("freeze", options.freeze)):
        for glob in globs:
            if "bias" in glob.lower() or not glob.endswith("*"):  # it means the biases
                continue
            missed = {
                bias: weight
                for bias, weight in weights_by_bias.items()
                if _matches([glob], (bias, *aliases[bias]))
                and not _matches(globs, (weight, *aliases[weight]))
            }
            if missed:
                warn(
                    f"the {setting} pattern {glob!r} matches the biases {listing(missed, 3)} but "
                    f"not their layers' weights, {listing(missed.values(), 3)}; name those too"
                )


def warn_of_no_gradient(
    cut_off: Mapping[str, Sequence[ir.Node]],
    origins: Mapping[str, Origin],
    options: ChooseParameters,
    warn: Say,
) -> None:
    names = []
    for name, readers in cut_off.items():
        origin = origins.get(name)
        is_weight = any(op_name(node) in ops.LAYERS for node in readers)
        if origin and origin.kind is not Kind.FOLDED:
            is_learnt = origin.kind is Kind.STATE and (is_weight or is_named_as_layers_are(name))
            is_weight = origin.kind is Kind.PARAMETER or is_learnt
        if is_weight and _matches(
            options.train or "*", (name, *(origin.aliases if origin else ()))
        ):
            names.append(origin.paths[0] if origin else name)
    if names:
        warn(
            f"no gradient reaches {listing(names)}, past integers or rounding, "
            "so they are not trained"
        )


def warn_of_frozen_norms(
    model: ir.Model, choice: Choice, roots: Sequence[ir.Value], warn: Say
) -> None:
    """Behind frozen layers alone, fixed statistics are what one wants."""
    moving = roles.descendants(model.graph, choice.trained.values()) & ancestors(roots)
    frozen = [
        name_of(operands(node)[1]).removesuffix(".weight")
        for node in model.graph
        if op_name(node) == "BatchNormalization"
        and node in moving
        and not attribute(node, "training_mode", 0)
    ]
    if frozen:
        warn(
            f"BatchNormalization is frozen in {listing(frozen, 3)}: it keeps its stored statistics "
            f"while the weights train; for the batch's own, export with {KEEP_BATCH_NORM}"
        )


def report_guesses(
    choice: Choice, origins: Mapping[str, Origin], options: ChooseParameters, warn: Say, note: Say
) -> None:
    """What the exporter leaves open about the tensors that are trained."""
    scales: list[str] = []
    others: list[str] = []
    tables: list[str] = []
    computed = []
    for name, value in choice.trained.items():
        origin, readers = origins.get(name), [node for node, _ in uses(value)]
        if origin is None or {name, *origin.paths} & set(options.train):
            continue
        if origin.kind is Kind.PARAMETER and not is_vector(shape_of(value)):
            tables += origin.paths[:1] if is_sinusoid_table(content(value)) else ()
        elif origin.kind is Kind.STATE and not _is_plainly_learnt(name, value):
            # Buffers most often scale or shift.
            joins = all(op_name(node) in ("Concat", *ops.LAYERS) for node in readers)
            (scales if is_vector(shape_of(value)) and not joins else others).append(name)
        elif origin.kind is Kind.FOLDED and origin.form is Form.COMPUTED:
            biases = (name_of(bias) for node in readers for bias in operands(node)[2:])
            if not any(origins[bias].kind is Kind.FOLDED for bias in biases if bias in origins):
                computed.append(name)  # the others hold a BatchNorm, which has been said
    for say, names in ((warn, scales), (note, others)):
        if names:
            say(
                f"the export does not tell parameters from buffers, and {listing(names)} were "
                "taken for parameters; freeze any that is not, or export with dynamo=True"
            )
    if computed:
        warn(
            f"the export computed {listing(computed, 3)} from parameters or buffers that it does "
            f"not name, and they are trained in their place; freeze any that is a buffer's, or "
            f"{torch_script.ADVICE}"
        )
    if tables:
        warn(
            f"the parameters {listing(tables, 3)} are tables of sines and cosines, and are "
            "trained, since no export records requires_grad; freeze them if the module does"
        )


def _is_plainly_learnt(path: str, value: ir.Value) -> bool:
    """A layer's bias has one axis. One that is stored as a row is a fixed offset as often."""
    shape = shape_of(value)
    is_row = len(shape) == 2 and shape[0] == 1 and "bias" in leaf_of(path)
    return is_named_as_layers_are(path) and not is_row
