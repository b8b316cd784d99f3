"""Giving a model its heads and adapters, and reading their starting values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ampc.graph.query import values_by_name
from ampc.step.manifest import Adapters
from ampc.support.errors import AmpcError, listing
from ampc.support.options.lora import LoRA
from ampc.support.options.training import ImportTraining
from ampc.training.adapters.heads import add_head, replace_head
from ampc.training.adapters.lora import Layers, add_adapters, find_layers, targeted
from ampc.training.adapters.peft_files import SavedAdapter
from ampc.training.importers.origins import Recovery, module_of, path_in


def add_heads(recovery: Recovery, options: ImportTraining) -> list[str]:
    """Those that are new outputs. Returns their parameters."""
    if options.head_on is None:
        return []
    if not options.new_head:
        raise AmpcError("head_on needs new_head, which names the head and counts its classes")
    added = []
    for output, classes in options.new_head.items():
        module = "head" if len(options.new_head) == 1 else f"head.{output}"
        added += add_head(recovery, output, classes, options.head_on, module)
    return added


def replace_heads(recovery: Recovery, options: ImportTraining) -> list[str]:
    heads = options.new_head.items() if options.head_on is None else ()
    return [name for output, classes in heads for name in replace_head(recovery, output, classes)]


def adapt(
    recovery: Recovery,
    roots: Sequence[str],
    heads: Sequence[str],
    asked: LoRA | None,
    saved: SavedAdapter | None,
    warn: Callable[[str], None],
) -> tuple[Adapters, dict[str, Any]]:
    """Add the adapters that were ``asked`` for, or else those that are ``saved``.

    Also returns the saved tensors, under their names or paths in this model.
    """
    named = values_by_name(recovery.model.graph)
    found = find_layers(recovery, [named[name] for name in roots])
    layers = {module: each for module, each in found.items() if each[0].stored.name not in heads}
    lora = asked or (saved.settings if saved else None)
    if lora is None:
        raise AmpcError(
            "the weights hold an adapter, but not its alpha; give the adapter's folder, "
            "or its settings with --lora or lora="
        )
    root = saved.root_in(layers) if saved else ""
    held = {path_in(root, module): pair for module, pair in saved.matrices.items()} if saved else {}
    is_chosen = lora.targets or not held
    chosen = targeted(recovery.model, layers, lora.targets) if is_chosen else list(held)
    if saved is not None:
        _check_fit(saved, held, layers, chosen, lora, warn)
    adapters = add_adapters(recovery, layers, [m for m in layers if m in chosen], lora)
    head_modules = dict.fromkeys(module_of(recovery.origins[name].paths[0]) for name in heads)

    values = {}
    for path, array in saved.others.items() if saved else ():
        values[path if module_of(path) in head_modules else path_in(root, path)] = array
    for module, pair in held.items():
        values |= {adapters.modules[module].down: pair["A"], adapters.modules[module].up: pair["B"]}
    return dataclasses.replace(adapters, heads=tuple(head_modules)), values


def _check_fit(
    saved: SavedAdapter,
    held: Mapping[str, Mapping[str, Any]],
    layers: Layers,
    chosen: Sequence[str],
    lora: LoRA,
    warn: Callable[[str], None],
) -> None:
    for module, pair in held.items():
        layer, down, up = layers[module][0], pair["A"].shape, pair["B"].shape
        if (down[1:], up[:-1]) != ((layer.inputs,), (layer.outputs,)):
            raise AmpcError(
                f"{saved.label} is for another model: its matrices for {module!r} are "
                f"{list(down)} and {list(up)}, and that layer has {layer.inputs} inputs and "
                f"{layer.outputs} outputs"
            )
        if {down[0], up[1]} != {lora.rank}:
            raise AmpcError(f"{saved.label} has rank {down[0]} for {module!r}, not {lora.rank}")
    if extra := [module for module in held if module not in chosen]:
        raise AmpcError(f"{saved.label} adapts {listing(extra, 3)}, which the targets leave out")
    if fresh := [module for module in chosen if module not in held]:
        warn(f"{saved.label} has nothing for {listing(fresh, 3)}, whose adapters start afresh")
    if saved.settings and saved.settings.alpha != lora.alpha:
        warn(
            f"{saved.label} was trained with alpha {saved.settings.alpha:g}, "
            f"and computes something else with {lora.alpha:g}"
        )
