"""usage: python -m benchmarks.torch_steps WORKLOAD (cpu | cuda | OUT.onnx)

Times PyTorch's eager training step, in fp32 on the CPU or under autocast on CUDA, or exports the
model. It runs in the peers' environment.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import EXPORTED, LEARNING_RATE, MOMENTUM, WORKLOADS, batch, time_steps


def build(name: str) -> nn.Module:
    """In eval mode, because the ONNX files have no dropout."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(1024, 10)).eval()
    if name == "cnn":
        layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 8 * 8, 10)).eval()
    from transformers import AutoModel, AutoModelForCausalLM

    if name == "minilm":
        repo = "sentence-transformers/all-MiniLM-L6-v2"
        return AutoModel.from_pretrained(repo, add_pooling_layer=False).eval()
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()


def loss_of(name: str, model: Callable[..., Any], feeds: dict[str, torch.Tensor]) -> torch.Tensor:
    labels = feeds.pop("labels")
    output = model(feeds["x"]) if name in EXPORTED else model(**feeds)[0]
    if WORKLOADS[name].loss.startswith("mse"):
        return nn.functional.mse_loss(output, labels)
    return nn.functional.cross_entropy(output.flatten(0, -2), labels.flatten())


def train(name: str, device: str) -> None:
    model, arrays, is_mixed = build(name).to(device), batch(name), device == "cuda"
    if WORKLOADS[name].optimizer == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    else:
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    scaler = torch.amp.GradScaler(device, enabled=is_mixed)

    def step() -> float:
        feeds = {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=is_mixed):
            loss = loss_of(name, model, feeds)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    time_steps(step, WORKLOADS[name].steps)


def export(name: str, path: str) -> None:
    example = (torch.from_numpy(batch(name)["x"]),)
    names = {"input_names": ["x"], "output_names": ["logits"]}
    torch.onnx.export(build(name), example, path, **names, opset_version=20, external_data=False)


if __name__ == "__main__":
    name, target = sys.argv[1:]
    (export if target.endswith(".onnx") else train)(name, target)
