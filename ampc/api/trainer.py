"""The public Trainer, which adds export to the runtime's: converting needs the passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ampc.graph.io.load import ModelSource
from ampc.graph.io.save import save_model
from ampc.support.files import PathLike
from ampc.support.settings import Settings
from ampc.trainer import trainer

_FP32 = ("float32", "fp32", "f32", "float")


def export_dtype(dtype: object) -> str | None:
    """The 16-bit type to convert to, or None for fp32."""
    if dtype is None or str(getattr(dtype, "__name__", dtype)).lower() in _FP32:
        return None
    return Settings(dtype=dtype).dtype  # type: ignore[arg-type]


class Trainer(trainer.Trainer):
    __doc__ = trainer.Trainer.__doc__

    def export(
        self,
        path: PathLike,
        dtype: str | None = None,
        *,
        data: Mapping[str, Any] | None = None,
        source: ModelSource | None = None,
    ) -> None:
        """Write the original model with its trained weights, in fp32 or converted to ``dtype``.

        ``data`` is a batch on which the conversion is measured, in place of synthetic inputs.
        ``source`` is the model that the step was compiled from. It is needed only to restore
        frozen weights that a saved step holds in 16 bits, and only if it has moved.
        """
        low = export_dtype(dtype)
        if not self._ranks.leads:
            return
        model = self._trained_model(source)
        if low is None:
            save_model(model, path)
        else:
            from ampc.api.convert import convert  # the passes, which training never loads

            inputs = {value.name for value in model.graph.inputs}  # which may lack the labels
            feeds = data and {name: item for name, item in data.items() if name in inputs}
            convert(
                model, dtype=low, data=feeds or None, target=self.target, device=self.device
            ).save(path)
