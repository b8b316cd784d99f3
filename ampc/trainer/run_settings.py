"""The settings of ``ampc train``, from flags, a TOML file and the checkpoint that is resumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampc.step import schedules
from ampc.step.step import Step
from ampc.support.config import check_format, check_keys, read_toml
from ampc.support.errors import AmpcError, require_count

FORMAT = 1
DEFAULT_BATCH_SIZE = 32

_COUNTS = ("epochs", "batch_size", "micro_batches", "eval_every", "patience", "checkpoint_every")
_SHAPE_KEYS = ("warmup_steps", "total_steps", "final_rate", "step_size", "gamma")
_REMEMBERED = ("batch_size", "micro_batches", "shuffle", "lr", "schedule", *_SHAPE_KEYS)


@dataclass(frozen=True)
class RunSettings:
    """None leaves the choice to the checkpoint, the step or the default."""

    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    micro_batches: int | None = None
    shuffle: bool | None = None
    seed: int | None = None
    eval_every: int | None = None
    use_fp16_test: bool = True
    keep_best: bool = False
    patience: int | None = None
    monitor: str | None = None
    checkpoint_every: int = 500
    cuda_graph: bool = False
    lr: float | None = None
    schedule: str | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None
    final_rate: float | None = None
    step_size: int | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "seed", *_COUNTS):
            if getattr(self, name) is not None:
                require_count(name.replace("_", "-"), getattr(self, name), int(name in _COUNTS))
        for name in ("shuffle", "use_fp16_test", "keep_best", "cuda_graph"):
            if not isinstance(given := getattr(self, name), bool | None):
                raise AmpcError(f"{name} must be true or false, not {given!r}")
        if not isinstance(self.monitor, str | None):
            raise AmpcError(f"monitor must name a figure, such as loss, not {self.monitor!r}")

    @classmethod
    def gather(cls, config: Path | None, **flags: Any) -> RunSettings:
        """The file's settings, with those flags that were given on top."""
        table = {}
        if config is not None:
            table = {k.replace("-", "_"): v for k, v in read_toml(config, "the config").items()}
            check_format(table, FORMAT, f"the config {config}")
            table.pop("format", None)
            check_keys(table, [item.name for item in dataclasses.fields(cls)], str(config))
        return cls(**table | _given(flags))

    def resuming(self, remembered: Mapping[str, Any]) -> RunSettings:
        """With gaps filled from an earlier run. A schedule that is named again starts afresh."""
        keys = [key for key in _REMEMBERED if not (self.schedule and key in _SHAPE_KEYS)]
        gaps = {key: remembered.get(key) for key in keys if getattr(self, key) is None}
        return dataclasses.replace(self, **_given(gaps))

    def remembered(self) -> dict[str, Any]:
        return _given({key: getattr(self, key) for key in _REMEMBERED})

    def batched(self, fixed: int | None, ranks: int) -> RunSettings:
        """With a batch size. For a step that takes ``fixed`` rows, it implies the micro-batches."""
        if fixed is None:
            return dataclasses.replace(self, batch_size=self.batch_size or DEFAULT_BATCH_SIZE)
        implied = fixed * ranks * (self.micro_batches or 1)
        size = self.batch_size or implied
        if size % fixed or (self.micro_batches and size != implied):
            needed = implied if self.micro_batches else f"{fixed} or a multiple of it"
            raise AmpcError(
                f"the step has a fixed batch size of {fixed}, so batch-size must be {needed}, "
                f"not {size}; export the model with a dynamic batch axis to choose freely"
            )
        return dataclasses.replace(self, batch_size=size, micro_batches=None)

    def chosen_schedule(self, step: Step, planned_steps: int) -> schedules.Schedule | None:
        """The schedule that these settings ask for, or None if they leave the step's alone."""
        given = _given({key: getattr(self, key) for key in _SHAPE_KEYS})
        given |= _given({"kind": self.schedule, "learning_rate": self.lr})
        manifest = step.manifest
        if not given:
            return None
        if manifest.learning_rate is None:
            raise AmpcError(
                "the model brought its own update, so ampc cannot set its learning rate"
            )
        own = manifest.schedule or {"kind": "warmup"}
        compiled = float(str(step.state[manifest.learning_rate].numpy().flat[0]))
        defaults = {
            "learning_rate": own.get("learning_rate", compiled),
            "total_steps": max(planned_steps, 1),
        }
        return schedules.from_table(given if self.schedule else own | given, defaults=defaults)


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in settings.items() if item is not None}
