"""usage: python record.py FOLDER

Records the cases that are defined here. It needs PyTorch and onnxscript, and does not use ampc.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

WORDS, WIDTH, ROWS, LENGTH, RATE, STEPS = 12, 6, 4, 5, 0.2, 8


class MergedModules(nn.Module):
    """The exporter keeps one of two equal modules that read the same tensor."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        expert = nn.Sequential(nn.Linear(WIDTH, 4), nn.ReLU(), nn.Linear(4, WIDTH))
        self.experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(2))
        self.left, self.right = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WORDS) for _ in range(2))

    def forward(self, x):
        h = self.embed(x)
        h = self.experts[0](h) + self.experts[1](h) * h
        return self.heads[0](self.left(h)) + self.heads[1](self.right(h))


class Tokens(nn.Module):
    """Two tokens of zeros, and rows of a table, are repeated over a fixed batch and stored."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.second = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.places = nn.Parameter(torch.randn(LENGTH + 2, WIDTH))
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, x):
        tokens = (self.first.expand(ROWS, -1, -1), self.second.expand(ROWS, -1, -1), self.embed(x))
        places = self.places[torch.arange(LENGTH + 2).repeat(ROWS, 1)]
        return self.head(torch.tanh(torch.cat(tokens, 1) + places))


class SharedTable(nn.Module):
    """A tied table is frozen by the path of a module that is never called."""

    def __init__(self):
        super().__init__()
        self.shared, self.embed = nn.Embedding(WORDS, WIDTH), nn.Embedding(WORDS, WIDTH)
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.pooler = nn.Sequential(nn.Linear(WIDTH, 2), nn.Tanh())
        self.embed.weight = self.head.weight = self.shared.weight

    def forward(self, x):
        return self.head(self.mix(self.embed(x)))


class PaddingRow(nn.Module):
    """The row at padding_idx gets a gradient from the tied head, and none from the lookup."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=1)
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.mix(self.embed(x)))


class CrossAttention(nn.Module):
    """Copies of a layer share the Split of their packed weights, which has no record."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = nn.MultiheadAttention(WIDTH, 2)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))

    def forward(self, x):
        h = self.embed(x)
        for layer in self.layers:
            memory = torch.tanh(h)
            h = h + layer(h, memory, memory, need_weights=False)[0]
        return self.head(h)


CASES = {
    "cross_attention_dynamo": (CrossAttention, []),
    "merged_modules_dynamo": (MergedModules, []),
    "repeated_tokens_dynamo": (Tokens, []),
    "shared_table_dynamo": (SharedTable, ["shared", "pooler"]),
    "padding_row_dynamo": (PaddingRow, []),
    "padding_row_legacy": (PaddingRow, []),
}


def record(folder, build, frozen):
    torch.manual_seed(0)
    model, x = build().eval(), torch.randint(WORDS, (ROWS, LENGTH))
    x[:2, -2:] = 1
    labels = torch.randint(WORDS, model(x).shape[:-1])
    folder.mkdir(exist_ok=True)
    np.savez(folder / "data.npz", x=x.numpy(), labels=labels.numpy())
    path, dynamo = folder / "model.onnx", folder.name.endswith("dynamo")
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model, (x,), path, dynamo=dynamo, external_data=False, **names)
    exported = onnx.load(path)
    for node in exported.graph.node:  # a stack trace holds the paths of this machine
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(exported, path)

    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(STEPS):
        loss = nn.functional.cross_entropy(model(x).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    case = {
        "about": build.__doc__,
        "minimize": {"loss": "cross_entropy:y", "freeze": [f"{name}.*" for name in frozen]},
        "learning_rate": RATE,
        "micro_batches": 1,
        "elements": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "losses": losses,
    }
    (folder / "case.json").write_text(json.dumps(case, indent=1))


if __name__ == "__main__":
    for name, arguments in CASES.items():
        record(Path(sys.argv[1], name), *arguments)
