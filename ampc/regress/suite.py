"""Suite files: which models to convert or compile, and how."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ampc.api.convert import conversion_pipeline
from ampc.api.decorate import decorate
from ampc.api.extend import load_plugins
from ampc.api.pipelines import own_pipeline, with_option
from ampc.passes.pipeline import Pipeline
from ampc.precision.op_lists import OpLists
from ampc.support.config import as_names, as_table, check_format, check_keys, read_toml
from ampc.support.errors import AmpcError, AmpcWarning, require_count, require_number
from ampc.support.files import PathLike
from ampc.support.options.commands import CONVERT, DECORATE, MINIMIZE
from ampc.support.settings import choose_device

FORMAT = 1

_SETTINGS = {"dtype", "level", "target"}
_CONVERT = {*_SETTINGS, "op_lists", *CONVERT}
_DECORATE, _MINIMIZE = {*_SETTINGS, "op_lists", "optimizer", *DECORATE}, MINIMIZE.keys() - {"data"}
_ENTRY = {"name", "model", "data", "slack", "device"}
_CONVERSION_KEYS = _ENTRY | _CONVERT | {"pipeline"}
_STEP_KEYS = _ENTRY | _DECORATE | _MINIMIZE | {"calibration_data", "steps", "batch_size", "seed"}
_PIPELINE_KEYS = _ENTRY | _SETTINGS | {"pipeline"}
_KEYS = sorted(_CONVERSION_KEYS | _STEP_KEYS)
_FILES = {name: option.files for name, option in (CONVERT | MINIMIZE).items() if option.files}
_FILES |= {"model": "one", "pipeline": "one", "calibration_data": "several"}
_MERGED = ("op_lists", "slack")


@dataclass(frozen=True)
class Slack:
    """How far a result may be from its baseline. docs/regression.md gives each rule."""

    error: float = 0.5
    loss: float = 0.02
    size: float = 0.02
    ops: float = 0
    skipped: float = 0

    def __post_init__(self) -> None:
        for name, share in vars(self).items():
            require_number(f"slack.{name}", share, lambda n: n >= 0, "a number of at least 0")


@dataclass(frozen=True)
class Training:
    data: list[Path]
    steps: int = 20
    batch_size: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("batch_size", self.batch_size)
        require_count("seed", self.seed, least=0)


@dataclass(frozen=True)
class Entry:
    name: str
    model: Path
    pipeline: Pipeline
    training: Training | None
    """None for a conversion."""
    slack: Slack
    files: list[Path]
    """All that the entry names."""
    device: str


@dataclass(frozen=True)
class Suite:
    path: Path
    baseline: Path
    entries: list[Entry]
    plugins: list[Path]


def read_suite(path: PathLike, device: str | None = None) -> Suite:
    """Every setting is checked here, so that a slip in the last entry costs no run."""
    file, where, table = Path(path), f"suite {path}", read_toml(path, "suite")
    device = device and choose_device(device)
    check_format(table, FORMAT, where)
    check_keys(table, ("format", "baseline", "plugins", "defaults", "models"), where)
    if not isinstance(table.get("models"), list) or not table["models"]:
        raise AmpcError(f"{where} lists no models; each is a [[models]] table")
    plugins = [file.parent / name for name in as_names(table.get("plugins"), f"{where}: plugins")]
    load_plugins(plugins)
    defaults = as_table(table.get("defaults", {}), f"{where}: defaults")
    check_keys(defaults, [key for key in _KEYS if key != "name"], f"{where}: defaults")
    entries: dict[str, Entry] = {}
    for number, item in enumerate(table["models"], 1):
        own = as_table(item, f"{where}, model {number}")
        label = f"{where}, model {own.get('name', number)!r}"
        check_keys(own, _KEYS, label)
        try:
            entry = _entry(own, defaults, file.parent, device)
        except AmpcError as error:
            raise AmpcError(f"{label}: {error}") from None
        if entries.setdefault(entry.name, entry) is not entry:
            raise AmpcError(f"{where} has two models called {entry.name!r}; give each a name")
    baseline = _text(table.get("baseline", f"{file.stem}.baseline.json"), f"{where}: baseline")
    return Suite(file, file.parent / baseline, list(entries.values()), plugins)


def _entry(
    own: dict[str, Any], defaults: dict[str, Any], folder: Path, device: str | None
) -> Entry:
    table = _with_defaults(own, defaults)
    if "model" not in table:
        raise AmpcError("it needs the key 'model', an ONNX file")
    files = _locate(table, folder)
    device = table["device"] = device or choose_device(table.get("device", "cpu"))
    if "op_lists" in table:
        table["op_lists"] = _record(OpLists, table["op_lists"], "op_lists")
    training = None
    if "loss" in table:
        if not table.get("data"):
            raise AmpcError("a step needs the key 'data', to train on")
        training = Training(**_among(table, {item.name for item in fields(Training)}))
        pipeline = _step_pipeline(table)
    elif "pipeline" in table:
        pipeline = own_pipeline(table["pipeline"], device, **_among(table, _SETTINGS))
        if any(call.name in ("update", "finish-step") for call in pipeline.calls):
            raise AmpcError("its pipeline makes a step; give 'loss' in place of 'pipeline'")
        if "data" in table:
            pipeline = with_option(pipeline, "calibrate", "data", table["data"])
    else:
        pipeline = conversion_pipeline(**_among(table, _CONVERT))
    name = _text(table.get("name", table["model"].stem), "name")
    slack = _record(Slack, table.get("slack", {}), "slack")
    return Entry(name, table["model"], pipeline, training, slack, files, device)


def _with_defaults(own: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A default that is for another kind of entry is passed over; the entry's own is refused."""
    table = defaults | own
    if "loss" in table:
        allowed, kind = _STEP_KEYS, "a step, which is what 'loss' makes of this entry"
    elif "pipeline" in table:
        allowed, kind = _PIPELINE_KEYS, "an entry with a 'pipeline'; set it in that file"
    else:
        allowed, kind = _CONVERSION_KEYS, "a conversion; add 'loss' to make this entry a step"
    for key in own:
        if key not in allowed:
            raise AmpcError(f"{key!r} does not apply to {kind}")
    for key in table.keys() & _MERGED:
        table[key] = as_table(defaults.get(key, {}), key) | as_table(own.get(key, {}), key)
    return _among(table, allowed)


def _locate(table: dict[str, Any], folder: Path) -> list[Path]:
    """Make the table's paths relative to ``folder``, and return them all."""
    files = []
    for key in table.keys() & _FILES:
        if _FILES[key] == "one":
            table[key] = folder / _text(table[key], key)
            files.append(table[key])
            continue
        table[key] = [folder / name for name in as_names(table[key], key)]
        files += table[key]
        if not table[key]:  # an empty list takes back a default
            del table[key]
    return files


def _step_pipeline(table: dict[str, Any]) -> Pipeline:
    with warnings.catch_warnings(action="ignore", category=AmpcWarning):
        amp = decorate(**{"optimizer": "adamw", **_among(table, _DECORATE)})
    return amp.pipeline(**_among(table, _MINIMIZE), data=table.get("calibration_data"))


def _among(table: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: item for key, item in table.items() if key in keys}


def _record(kind: Any, table: Mapping[str, Any], where: str) -> Any:
    known: Sequence[str] = [item.name for item in fields(kind)]
    check_keys(table, known, where)
    return kind(**table)


def _text(item: Any, where: str) -> str:
    if not isinstance(item, str) or not item.strip():
        raise AmpcError(f"{where} must be a string that is not empty, not {item!r}")
    return item
