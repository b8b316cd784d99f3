"""Adapters on disk, in the layout of Hugging Face's peft: a folder of two files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.tensors import Array
from ampc.step.manifest import Manifest
from ampc.step.state_file import write_tensors
from ampc.support.config import parse_json
from ampc.support.errors import AmpcError, listing
from ampc.support.files import PathLike, existing_file, writing
from ampc.support.options.lora import LoRA
from ampc.training.importers.origins import leaf_of, module_of, path_in
from ampc.training.weights import Weights, read_weights

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.\w+(?=\.))?)(?=\.)")
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_VARIANTS = (
    "use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication",
    "target_parameters", "trainable_token_indices", "alora_invocation_tokens", "use_qalora",
)  # fmt: skip
"""Settings of peft's that change what an adapter computes."""


@dataclass(frozen=True)
class SavedAdapter:
    label: str
    matrices: dict[str, dict[str, Array]]
    """By module, its ``A`` and its ``B``."""
    others: dict[str, Any]
    """The other tensors that were trained, by path."""
    settings: LoRA | None
    """None if there was no configuration."""

    def root_in(self, modules: Collection[str]) -> str:
        """What stands before this adapter's paths in ``modules``, such as a wrapper's ``model``."""
        first = next(iter(self.matrices))
        roots = [
            m.removesuffix(first).rstrip(".") for m in modules if f".{m}".endswith(f".{first}")
        ]
        missing = {r: [m for m in self.matrices if path_in(r, m) not in modules] for r in roots}
        fitting = sorted((root for root in roots if not missing[root]), key=len)
        if not fitting:
            unknown = min(missing.values(), key=len, default=None)
            raise AmpcError(
                f"{self.label} is for another model: it adapts "
                f"{listing(unknown or [m for m in self.matrices if m not in modules], 3)}, "
                f"and this model's layers are {listing(modules, 3)}"
            )
        if len(fitting) > 1 and fitting[0]:
            raise AmpcError(f"{self.label} fits the model under each of {listing(fitting)}")
        return fitting[0]


def read_starting_values(weights: Weights) -> tuple[Mapping[str, Any] | SavedAdapter, list[Path]]:
    """As ``read_weights``, but it also reads an adapter: its folder, or its tensors."""
    label, config = "the adapter", None
    if isinstance(weights, str | os.PathLike):
        label, path = f"the adapter {weights}", Path(weights)
        if any((path / name).is_file() for name in (CONFIG, TENSORS)):
            weights = path = existing_file(path / TENSORS, "the adapter's tensors")
        config = path.with_name(CONFIG) if path.name == TENSORS else None
    arrays, files = read_weights(weights)
    # A checkpoint also has the optimizer's state for each matrix.
    keys = [key for key in arrays if isinstance(key, str) and not key.startswith("ampc/")]
    matrices: dict[str, dict[str, Array]] = {}
    others = {}
    if not any(".lora_" in key for key in keys) and config is None:
        return arrays, files
    for key in keys:
        if found := _MATRIX.fullmatch(key.removeprefix(_PREFIX)):
            matrices.setdefault(found.group(1), {})[found.group(2)] = np.asarray(arrays[key])
        else:
            others[_WRAPPERS.sub("", key.removeprefix(_PREFIX))] = arrays[key]
    settings = _read_config(config) if config and config.is_file() else None
    if odd := [key for key in others if ".lora_" in key]:
        raise AmpcError(f"{label} holds {listing(odd, 3)}; only LoRA on linear layers can be read")
    if not matrices:
        raise AmpcError(f"{label} holds no lora_A or lora_B")
    if lone := [module for module, pair in matrices.items() if len(pair) < 2]:
        raise AmpcError(f"{label} has only one of lora_A and lora_B for {listing(lone, 3)}")
    if settings is not None and config is not None:
        files.append(config.resolve())
    return SavedAdapter(label, matrices, others, settings), files


def _read_config(path: Path) -> LoRA:
    config = parse_json(path.read_text(encoding="utf-8", errors="replace"), str(path))
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise AmpcError(f"{path} is for {kind!r}; only LoRA can be read")
    if used := [key for key in _VARIANTS if config.get(key)]:
        raise AmpcError(f"{path} sets {listing(used)}; only plain LoRA can be read")
    if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        raise AmpcError(
            f"{path} was started by {start!r}, which changes the base's weights; "
            "save it as plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
    try:
        lora = LoRA(
            config.get("r", 8), config.get("lora_alpha", 8), (), config.get("lora_dropout", 0)
        )
    except AmpcError as error:
        raise AmpcError(f"{path}: {error}") from None
    if config.get("use_rslora"):  # which divides alpha by the rank's root
        return LoRA(lora.rank, lora.alpha * lora.rank**0.5, (), lora.dropout)
    return lora


def adapter_files(folder: PathLike) -> list[Path]:
    if Path(folder).exists() and not Path(folder).is_dir():
        raise AmpcError(f"an adapter is saved as a folder, and {folder} is a file")
    return [Path(folder, TENSORS), Path(folder, CONFIG)]


def require_adapters(manifest: Manifest) -> None:
    if manifest.lora is None:
        raise AmpcError("the step has no adapter to save; compile it with --lora or lora=")


def write_adapter(
    folder: PathLike, manifest: Manifest, parameters: Mapping[str, Array], root: str | None
) -> None:
    """``root`` is left out of each path. By default it is the wrapper that the export had."""
    require_adapters(manifest)
    lora, tensors = manifest.lora, {}
    assert lora is not None
    root = lora.root if root is None else root.strip(".")

    def within(path: str) -> str:
        if root and not path.startswith(f"{root}."):
            raise AmpcError(f"{path!r} is not inside the module {root!r}; give another root")
        return path.removeprefix(f"{root}.") if root else path

    for name, array in parameters.items():
        path = manifest.paths.get(name, (name,))[0]
        if not np.isfinite(array).all():
            raise AmpcError(f"{path!r} is no longer finite, so the adapter is not saved")
        if module_of(path) in lora.modules:  # peft moves an adapted layer one level down
            path = f"{module_of(path)}.base_layer.{leaf_of(path)}"
        key = path if module_of(path) in lora.heads and not path.startswith(root) else within(path)
        held = array.T if name in lora.transposed else array
        tensors[_PREFIX + key] = ir.Tensor(np.ascontiguousarray(held))
    heads = [head.removeprefix(f"{root}.") for head in lora.heads]
    config = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(map(within, lora.modules)),
        "modules_to_save": heads or None,
        "bias": "none",
    }
    with writing(*adapter_files(folder)) as (data, text):
        write_tensors(data, tensors, {"format": "pt"})
        text.write(json.dumps(config, indent=2).encode() + b"\n")
