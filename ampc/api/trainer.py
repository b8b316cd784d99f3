"""The public Trainer, which adds export to the runtime's: converting needs the passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ampc.graph.io.load import ModelSource
from ampc.graph.io.save import save_model
from ampc.support.files import PathLike
from ampc.support.settings import Settings
from ampc.trainer import trainer
from ampc.trainer.export import settle_types
from ampc.training.adapters.peft_files import require_adapters, write_adapter

_FP32 = ("float32", "fp32", "f32", "float")


def export_dtype(dtype: object) -> str | None:
    """In its one spelling. None stands for the types that the model came in."""
    if dtype is None:
        return None
    if str(getattr(dtype, "__name__", dtype)).lower() in _FP32:
        return _FP32[0]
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
        """Write the original model with its trained weights, in its own types or in ``dtype``.

        Adapters are merged into their weights, except quantized ones.
        ``data`` is a batch on which the conversion is measured, in place of synthetic inputs.
        ``source`` is the model that the step was compiled from. It is needed only to restore
        frozen weights that a saved step holds in 16 bits, and only if it has moved.
        """
        low = export_dtype(dtype)
        if not self._ranks.leads:
            return
        model = self._trained_model(source)
        if settle_types(model, low) or low in (None, _FP32[0]):
            save_model(model, path)
        else:
            from ampc.api.convert import convert  # the passes, which training never loads

            assert low is not None
            inputs = {value.name for value in model.graph.inputs}  # which may lack the labels
            feeds = data and {name: item for name, item in data.items() if name in inputs}
            convert(
                model, dtype=low, data=feeds or None, target=self.target, device=self.device
            ).save(path)

    def save_adapter(self, folder: PathLike, *, root: str | None = None) -> None:
        """Write the LoRA adapters, and whatever else is trained, as a folder that peft loads.

        ``root`` is the path of the module that peft will be given. By default that is the
        transformers model, even if another module was wrapped around it for the export.
        """
        require_adapters(self._manifest)
        if self._ranks.leads:
            write_adapter(folder, self._manifest, self.parameters(), root)
