"""usage: python -m benchmarks.torch_exports FOLDER

Exports small, newly initialized models with both of PyTorch's exporters, and records how PyTorch
trains each, whole and partly frozen. It runs in the peers' environment.
"""

from __future__ import annotations

import copy
import fnmatch
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

RATE, STEPS, BATCH, TOKENS, WORDS, CLASSES, PIXELS = 0.05, 10, 8, 12, 64, 5, 16
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
EXPORTS: dict[str, dict[str, Any]] = {
    "default": {},
    "legacy": {"dynamo": False},
    "unoptimized": {"optimize": False},
    "training": {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING},
}
"""The two exporters as they come, and the settings that ampc may ask for."""
FROZEN = {
    "bert": ["*.embeddings.*", "*.layer.0.*"],
    "llama": ["*.embed_tokens.*", "*.self_attn.*"],
    "vit": ["*.embeddings.*", "*.0.*"],
    "resnet": ["*.embedder.*", "*.stages.0.*"],
}


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask)).logits


def build(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    ids = torch.randint(1, WORDS, (BATCH, TOKENS))
    text = {"x": ids, "mask": torch.ones_like(ids)}
    images = {"x": torch.randn(BATCH, 3, PIXELS, PIXELS)}
    if name == "bert":
        config = transformers.BertConfig(
            vocab_size=WORDS, max_position_embeddings=16, num_labels=CLASSES, **SIZES, **NO_DROPOUT
        )
        return transformers.BertForSequenceClassification(config), text
    if name == "llama":
        config = transformers.LlamaConfig(
            vocab_size=WORDS, num_key_value_heads=1, tie_word_embeddings=True, **SIZES
        )
        config.use_cache = False
        return transformers.LlamaForCausalLM(config), text
    if name == "vit":
        config = transformers.ViTConfig(
            image_size=PIXELS, patch_size=8, num_labels=CLASSES, **SIZES, **NO_DROPOUT
        )
        return transformers.ViTForImageClassification(config), images
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    config.num_labels = CLASSES
    return transformers.ResNetForImageClassification(config), images


def train(
    start: torch.nn.Module, inputs: list[torch.Tensor], labels: torch.Tensor, freeze: list[str]
) -> dict[str, Any]:
    model = copy.deepcopy(start).train()
    for path, parameter in model.named_parameters():
        parameter.requires_grad_(not any(fnmatch.fnmatchcase(path, glob) for glob in freeze))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, RATE), []
    for _ in range(STEPS):
        logits, targets = model(*inputs), labels
        if logits.ndim == 3:
            logits, targets = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"freeze": freeze, "elements": sum(p.numel() for p in trained), "losses": losses}


def record(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    network, feeds = build(name)
    model, inputs = Logits(network), list(feeds.values())
    is_causal = name == "llama"
    labels = feeds["x"] if is_causal else torch.randint(CLASSES, (BATCH,))
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", labels=labels.numpy(), **{k: v.numpy() for k, v in feeds.items()})
    for way, settings in EXPORTS.items():
        torch.onnx.export(
            copy.deepcopy(model),
            tuple(inputs),
            folder / f"{way}.onnx",
            input_names=list(feeds),
            output_names=["logits"],
            **settings,
        )
    case = {
        "loss": "causal_lm:logits" if is_causal else "cross_entropy:logits",
        "learning_rate": RATE,
        "runs": [train(model, inputs, labels, freeze) for freeze in ([], FROZEN[name])],
    }
    (folder / "case.json").write_text(json.dumps(case))  # last, so that it marks a whole folder


if __name__ == "__main__":
    for key in FROZEN:
        if not Path(sys.argv[1], key, "case.json").exists():
            record(key, Path(sys.argv[1], key))
