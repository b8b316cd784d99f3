"""An optimizer as plain data, which is how configuration and pipeline files hold it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ampc.step import schedules
from ampc.support.config import as_names, as_table, check_keys
from ampc.support.errors import AmpcError
from ampc.support.settings import choose
from ampc.training.optim.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from ampc.training.optim.optimizers import SGD, Adam, AdamW, L1Decay, L2Decay, Momentum, Optimizer

OPTIMIZERS = {made.kind: made for made in (SGD, Momentum, Adam, AdamW)}
_NESTED: dict[str, dict[str, Any]] = {
    "weight_decay": {made.kind: made for made in (L1Decay, L2Decay)},
    "grad_clip": {
        made.kind: made for made in (ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue)
    },
}
_NONE = {"weight_decay": 0.0, "grad_clip": False}
"""TOML has no null, and a group may need to turn a setting off."""


def from_table(table: Any, where: str = "optimizer") -> Optimizer:
    """From a table with a ``kind``, or that word alone. An ``Optimizer`` is returned as it is."""
    if isinstance(table, Optimizer):
        return table
    given = {"kind": table} if isinstance(table, str) else as_table(table, where)
    settings = _objects({"kind": "adamw", **given})
    if isinstance(rate := settings.get("learning_rate"), Mapping):
        settings["learning_rate"] = schedules.from_table(rate, f"{where}: learning_rate")
    if isinstance(groups := settings.get("parameters"), list):
        place = f"{where}: a parameter group"
        settings["parameters"] = [_objects(as_table(group, place)) for group in groups]
    optimizer: Optimizer = _make(OPTIMIZERS, settings, "optimizer")
    return optimizer


def to_table(item: Any) -> Any:
    """The inverse of ``from_table``. A callable that is not a built-in schedule stays as it is."""
    if type(item) in schedules.KINDS.values():
        return schedules.to_table(item)
    if callable(item):
        return item
    if dataclasses.is_dataclass(item):
        given = {
            field.name: getattr(item, field.name)
            for field in dataclasses.fields(item)
            if getattr(item, field.name) is not None or field.default is not None
        }
        return to_table({"kind": item.kind, **given})  # type: ignore[union-attr]
    if isinstance(item, Mapping):
        return {
            key: list(as_names(value, key))
            if key == "params"
            else to_table(_NONE[key] if value is None else value)
            for key, value in item.items()
        }
    if isinstance(item, list | tuple):
        return [to_table(value) for value in item]
    return item.item() if hasattr(item, "item") else item


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    for key, kinds in _NESTED.items():
        if isinstance(settings.get(key), Mapping):
            settings[key] = _make(kinds, dict(settings[key]), key)
    if settings.get("grad_clip") is False:
        settings["grad_clip"] = None
    return settings


def _make(kinds: Mapping[str, Any], settings: dict[str, Any], what: str) -> Any:
    if "kind" not in settings:
        raise AmpcError(f"{what} needs a kind: {', '.join(kinds)}")
    made = kinds[choose(what, settings.pop("kind"), kinds)]
    fields = dataclasses.fields(made)
    check_keys(settings, [field.name for field in fields], f"{what} {made.kind}")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in settings:
            raise AmpcError(f"{what} {made.kind} needs {field.name}")
    return made(**settings)
