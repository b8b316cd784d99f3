"""Checkpoint format 1: state by parameter name, so that it outlives packing, level and dtype.

All that is not a tensor is JSON under one metadata key, so the same state gives the same bytes.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.io.load import SOURCES
from ampc.graph.tensors import FLOAT, LOW, Array, convert_array
from ampc.step import former
from ampc.step.manifest import BAD_STEPS, GOOD_STEPS, STEP_COUNT, STOP_UPDATE, Span
from ampc.step.state_file import raw_bytes, read_tensors, write_tensors
from ampc.step.step import Step
from ampc.support.config import check_format, parse_json
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.support.files import PathLike, writing

FORMAT = 1
METADATA_KEY = "ampc.checkpoint"
FILE_NAME = "checkpoint.safetensors"
_AS_EXPORTED = "parameters_as_exported"
"""In the record if the step's parameters need no correction: see ``former``."""

Reader = Callable[[str], Array]
"""Gives the present value of a state input."""


@dataclass(frozen=True)
class Progress:
    steps: int = 0
    """Steps taken, skipped ones included."""
    applied_steps: int = 0
    seed: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON data of the loop that drives the Trainer, such as its place in the data."""


@dataclass(frozen=True)
class _Entry:
    """Where in the state one tensor of a checkpoint lives."""

    span: Span
    shape: tuple[int, ...]

    def view(self, array: Array) -> Array:
        start = self.span.offset
        return array.reshape(-1)[start : start + math.prod(self.shape)].reshape(self.shape)


def checkpoint_file(path: PathLike) -> Path:
    """``path``, or the checkpoint in it if it is a folder."""
    return Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)


def first_not_finite(step: Step, read: Reader) -> str | None:
    """The name of a tensor that training has made infinite or NaN."""
    read = functools.lru_cache(maxsize=1)(read)  # entries come bucket by bucket
    spoilt = []
    for name, entry in _entries(step).items():
        finite = np.isfinite(entry.view(read(entry.span.tensor)))
        if not finite.all():  # a model may start with infinities, as in a mask
            started_finite = np.isfinite(entry.view(step.state[entry.span.tensor].numpy()))
            if (started_finite & ~finite).any():
                spoilt.append(name)
    in_model_order = (name for name in step.manifest.parameters if name in spoilt)
    return next(in_model_order, spoilt[0] if spoilt else None)


def save(path: Path, step: Step, read: Reader, progress: Progress) -> None:
    if spoilt := first_not_finite(step, read):
        raise AmpcError(f"refusing to write {path}: {spoilt!r} is no longer finite")
    read = functools.lru_cache(maxsize=1)(read)

    def tensor(entry: _Entry) -> Any:
        held = step.state[entry.span.tensor].dtype
        dtype = FLOAT if held in LOW else held
        return ir.LazyTensor(
            lambda: ir.Tensor(convert_array(entry.view(read(entry.span.tensor)), dtype)),
            dtype,
            ir.Shape(entry.shape),
        )

    tensors = {name: tensor(entry) for name, entry in _entries(step).items()}
    record = {
        "format": FORMAT,
        "model_id": step.manifest.model_id,
        "optimizer": step.manifest.optimizer,
        **asdict(progress),
        "scalars": {role: read(name).item() for role, name in _scalars(step).items()},
        "compiled_rate": _compiled_rate(step),
    }
    if former.METADATA_KEY in step.model.metadata_props:
        record[_AS_EXPORTED] = True
    try:
        record = json.loads(json.dumps(record, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise AmpcError(f"refusing to write {path}: its progress is not JSON: {error}") from None
    text = json.dumps({**record, "checksum": _checksum(record, tensors)})
    with writing(path, inputs=step.model.meta.get(SOURCES, ())) as (stream,):
        write_tensors(stream, tensors, {METADATA_KEY: text})


class Checkpoint:
    """A file that is known to be whole and to fit ``step``."""

    def __init__(self, path: Path, step: Step) -> None:
        self._step, self._entries = step, _entries(step)
        self._tensors, metadata = read_tensors(path, "the checkpoint")
        where = f"the checkpoint {path}"
        if METADATA_KEY not in metadata:
            raise AmpcError(f"{path} is not an ampc checkpoint: it has no {METADATA_KEY!r} key")
        self._record = record = parse_json(
            metadata[METADATA_KEY], f"{where} is damaged: its record"
        )
        check_format(record, FORMAT, where)
        if record.pop("checksum", None) != _checksum(record, self._tensors):
            raise AmpcError(f"{where} is damaged: its contents do not match their checksum")
        self._is_former = record["model_id"] != step.manifest.model_id and self._fits_former()
        if misfit := self._other_optimizer() if self._is_former else self._misfit():
            raise AmpcError(f"{where} {misfit}")
        if self._is_former:
            warnings.warn(f"{where} {self._correct()}", AmpcWarning, stacklevel=3)
        self.progress = Progress(**{key: record[key] for key in asdict(Progress())})

    def _misfit(self) -> str | None:
        manifest, tensors = self._step.manifest, self._tensors
        weights = [*manifest.parameters, *manifest.statistics]
        if missing := [name for name in weights if name not in tensors]:
            return f"is for another model: it lacks {listing(missing)}"
        for name, entry in self._entries.items():
            if name in tensors and (shape := tensors[name].shape.numpy()) != entry.shape:
                return (
                    f"is for another model: its {name!r} has shape {list(shape)}, "
                    f"not {list(entry.shape)}"
                )
        if self._record["model_id"] != manifest.model_id:
            return "is for another model: the graph, its frozen weights or what is trained differ"
        return self._other_optimizer()

    def _other_optimizer(self) -> str | None:
        different = sorted(self._tensors.keys() ^ self._entries.keys())
        if self._is_former:  # the slots of a parameter that only one has tell nothing
            shared = self._tensors.keys() & self._entries.keys()
            different = [name for name in different if _owner(name) in shared]
        if not different:
            return None
        return (
            f"is for another optimizer: it was written by {self._record['optimizer']}, the "
            f"step uses {self._step.manifest.optimizer}, and only one has {listing(different, 2)}"
        )

    def _fits_former(self) -> bool:
        """Whether this is of the same model, with the parameters that ampc 0.1.0 found in it."""
        if _AS_EXPORTED in self._record or (before := former.read(self._step)) is None:
            return False
        shapes = {n: t.shape for n, t in self._tensors.items() if not n.startswith("ampc/")}
        return bool(before.model_id(self._step, shapes) == self._record["model_id"])

    def _correct(self) -> str:
        """Give separated parameters the state of the one that they were, and say what changed."""
        before, tensors = former.read(self._step), self._tensors
        assert before is not None
        held = [name for name in tensors if not name.startswith("ampc/")]
        new = [n for n in self._entries if not n.startswith("ampc/") and n not in tensors]
        sources = {name: source for name in new if (source := before.added.get(name)) in held}
        for name in self._entries:
            if (owner := _owner(name)) in sources:
                stored = name.removesuffix(owner) + str(sources[owner])
                if stored in tensors:
                    tensors[name] = tensors[stored]
        dropped = [name for name in held if name not in self._entries]
        changes = {
            "go on from the tensors that they were merged into": [*sources],
            "are trained now, from the model's values": [n for n in new if n not in sources],
            "are no longer trained, and have the step's values (to keep the checkpoint's, "
            "compile with it as --weights)": dropped,
        }
        said = [f"{listing(names)} {change}" for change, names in changes.items() if names]
        what = "; ".join(said) or "the same ones are trained"
        return f"was written before this model's parameters were corrected: {what}"

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every state input of the step, one at a time. What is not stored starts afresh."""
        step = self._step
        places: dict[str, list[tuple[str, _Entry]]] = {}
        copies = [
            (name, _Entry(parameter.low, parameter.shape))
            for name, parameter in step.manifest.parameters.items()
            if parameter.low is not None
        ]
        for name, entry in (*self._entries.items(), *copies):
            places.setdefault(entry.span.tensor, []).append((name, entry))
        scalars = self._restored_scalars()
        for state, start in step.state.items():
            array = np.array(start.numpy())
            for name, entry in places.get(state, ()):
                if (stored := self._tensors.get(name)) is not None:
                    entry.view(array)[...] = convert_array(stored.numpy(), start.dtype)
            if state in scalars:
                array[...] = scalars[state]
            yield state, array

    def _restored_scalars(self) -> dict[str, Any]:
        stored, step = dict(self._record["scalars"]), self._step
        if self._record["compiled_rate"] != _compiled_rate(step):
            stored.pop("learning_rate", None)  # the step was compiled again, to change its rate
        restored = {name: stored[role] for role, name in _scalars(step).items() if role in stored}
        if STEP_COUNT in step.manifest.counters:
            restored[step.manifest.counters[STEP_COUNT]] = self.progress.applied_steps
        return restored


def _owner(name: str) -> str:
    """The parameter, if ``name`` is of one of its slots."""
    return name.split("/", 2)[-1] if name.startswith("ampc/") else name


def _entries(step: Step) -> dict[str, _Entry]:
    manifest = step.manifest
    entries = {}
    for name, parameter in manifest.parameters.items():
        entries[name] = _Entry(parameter.span, parameter.shape)
        for slot, span in parameter.slots.items():
            entries[f"ampc/{slot}/{name}"] = _Entry(span, parameter.shape)
    for name, state in manifest.statistics.items():
        entries[name] = _Entry(Span(state), step.state[state].shape.numpy())
    # State that a user's pass added is known only by its own name.
    known = {span.tensor for _, span in manifest.held()} | set(manifest.statistics.values())
    known |= {*manifest.counters.values(), manifest.loss_scale or "", manifest.learning_rate or ""}
    for state in manifest.state.keys() - known:
        entries[f"ampc/state/{state}"] = _Entry(Span(state), step.state[state].shape.numpy())
    return dict(
        sorted(entries.items(), key=lambda item: (item[1].span.tensor, item[1].span.offset))
    )


def _scalars(step: Step) -> dict[str, str]:
    """State inputs by role. A fixed loss scale is a setting of the step, and is left out."""
    manifest = step.manifest
    roles = {role: manifest.counters.get(role) for role in (GOOD_STEPS, BAD_STEPS, STOP_UPDATE)}
    roles["loss_scale"] = manifest.loss_scale if GOOD_STEPS in manifest.counters else None
    roles["learning_rate"] = manifest.learning_rate
    return {role: name for role, name in roles.items() if name is not None}


def _compiled_rate(step: Step) -> float | None:
    name = step.manifest.learning_rate
    return None if name is None else float(step.state[name].numpy().item())


def _checksum(record: Mapping[str, Any], tensors: Mapping[str, Any]) -> str:
    described = {
        name: [t.dtype.name, t.shape.numpy(), hashlib.sha256(raw_bytes(t)).hexdigest()]
        for name, t in tensors.items()
    }
    return hashlib.sha256(json.dumps([record, described], sort_keys=True).encode()).hexdigest()
