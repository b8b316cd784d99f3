"""The settings of 'ampc compile': a TOML file, with flags laid over it."""

from __future__ import annotations

import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ampc.cli.flags import given
from ampc.precision.op_lists import OpLists
from ampc.support.config import as_names, as_table, check_format, check_keys, read_toml
from ampc.support.errors import AmpcError
from ampc.support.options.commands import DECORATE, MINIMIZE, OP_LISTS
from ampc.support.options.lora import lora_table
from ampc.training.optim.optimizer_table import from_table

FORMAT = 1

_DECORATE = ("level", "dtype", "target", *DECORATE)
_OPTIMIZER_FLAGS = (
    "optimizer", "lr", "momentum", "nesterov", "beta1", "beta2", "epsilon", "weight_decay",
    "l1_decay", "rescale_grad", "clip_global_norm", "clip_norm", "clip_value", "multi_tensor",
    "bucket_size",
)  # fmt: skip
_LORA_KEYS = {"lora": "targets", **{f"lora_{key}": key for key in ("rank", "alpha", "dropout")}}
_KEYS = {
    "optimizer": "kind",
    "lr": "learning_rate",
    "nesterov": "use_nesterov",
    "multi_tensor": "use_multi_tensor",
}
"""The flags whose settings have longer names."""


def read_settings(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for ``decorate``, and those for ``minimize``."""
    table = {} if flags["config"] is None else _read_config(flags["config"])
    own = {flag: value for flag, value in flags.items() if value not in (None, [])}
    settings = table | own | given(flags, MINIMIZE)
    if lora := {key: own[flag] for flag, key in _LORA_KEYS.items() if flag in own}:
        settings["lora"] = lora_table(table.get("lora", {}), "lora") | lora

    optimizer = table.get("optimizer", {})
    optimizer = {"kind": optimizer} if isinstance(optimizer, str) else optimizer
    optimizer = as_table(optimizer, "optimizer")
    changes = _optimizer_settings({flag: own[flag] for flag in _OPTIMIZER_FLAGS if flag in own})
    if isinstance(schedule := optimizer.get("learning_rate"), dict) and "lr" in own:
        changes["learning_rate"] = schedule | {"learning_rate": own["lr"]}
    if "group" in own:
        changes["parameters"] = [_group(text) for text in own["group"]]

    lists = as_table(table.get("op_lists", {}), "op_lists")
    check_keys(lists, OP_LISTS, "op_lists")
    lists |= given(flags, OP_LISTS)
    return (
        {"optimizer": from_table(optimizer | changes), "op_lists": OpLists(**lists)}
        | {key: settings[key] for key in _DECORATE if key in settings},
        {key: settings[key] for key in MINIMIZE if key in settings},
    )


def _read_config(path: Path) -> dict[str, Any]:
    table, where = read_toml(path, "config"), f"config {path}"
    check_format(table, FORMAT, where)
    check_keys(table, ("format", "optimizer", "op_lists", *_DECORATE, *MINIMIZE), where)
    for key in table.keys() & MINIMIZE:
        if MINIMIZE[key].files == "several":
            table[key] = [path.parent / name for name in as_names(table[key], f"{where}: {key}")]
        elif MINIMIZE[key].names_files(table[key]):
            if not isinstance(table[key], str):
                raise AmpcError(f"{where}: {key} must be a file's name, not {table[key]!r}")
            table[key] = path.parent / table[key]
    return table


def _optimizer_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for flag, value in flags.items():
        key = _KEYS.get(flag, flag)
        if flag == "l1_decay":
            key, value = "weight_decay", {"kind": "l1", "coeff": value}
        elif flag == "clip_value":
            key, value = "grad_clip", {"kind": "value", **_limits(str(value))}
        elif flag in ("clip_norm", "clip_global_norm"):
            key, value = "grad_clip", {"kind": flag.removeprefix("clip_"), "clip_norm": value}
        if set_by.setdefault(key, flag) != flag:
            first, second = (name.replace("_", "-") for name in (set_by[key], flag))
            raise AmpcError(f"--{first} and --{second} cannot be used together")
        settings[key] = value
    return settings


def _limits(text: str) -> dict[str, float]:
    try:
        numbers = [float(part) for part in text.split(",")]
        return dict(zip(("min", "max")[-len(numbers) :], numbers, strict=True))
    except ValueError:
        raise AmpcError(f"--clip-value takes MAX or MIN,MAX, not {text!r}") from None


def _group(text: str) -> dict[str, Any]:
    """Globs, then settings by the names of their flags or their keys."""
    try:
        words = [word.partition("=") for word in shlex.split(text)]
    except ValueError as error:
        raise AmpcError(f"--group {text!r} cannot be read: {error}") from None
    flags = {key.replace("-", "_"): _literal(value) for key, equals, value in words if equals}
    return {"params": [glob for glob, equals, _ in words if not equals]} | _optimizer_settings(
        flags
    )


def _literal(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(text)  # .5, which TOML does not take
        except ValueError:
            return text
