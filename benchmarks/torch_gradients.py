"""usage: python -m benchmarks.torch_gradients MODEL FOLDER

Exports a corpus model with PyTorch's own parameters, and records two labelled batches and
PyTorch's gradient on the first. It runs in the peers' environment.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

from models.corpus import AXES, CORPUS, GERMAN, OPSET, Exported, Feeds, tokenize, typed_sentences

IGNORED = -100
SOURCES = {name: entry for name, entry in CORPUS.items() if isinstance(entry, Exported)} | {
    "minilm": Exported(
        "sentence-transformers/all-MiniLM-L6-v2", typed_sentences, "AutoModel", "last_hidden_state"
    )
}


class Wrapper(torch.nn.Module):
    def __init__(self, entry: Exported, names: list[str]) -> None:
        super().__init__()
        self.entry, self.names = entry, names
        self.model = getattr(transformers, entry.loader).from_pretrained(entry.repo)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.padding_idx = None  # so that every row has a gradient to compare

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.model(**inputs, **self.entry.options)[self.entry.output]


def labels_for(entry: Exported, feeds: Feeds, output: torch.Tensor, held_out: bool) -> np.ndarray:
    """The next tokens for a language model; otherwise random classes or numbers."""
    random = np.random.default_rng(held_out)
    if entry.output != "logits":
        return random.standard_normal(output.shape, np.float32)
    if output.ndim == 2:
        return random.integers(0, output.shape[1], output.shape[0])
    if "decoder_input_ids" in feeds:
        target = tokenize(entry.repo, GERMAN[held_out])
        return np.where(target["attention_mask"], target["input_ids"], IGNORED)
    tokens = np.where(feeds["attention_mask"], feeds["input_ids"], IGNORED)
    return np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


def gradient(
    model: Wrapper, inputs: list[torch.Tensor], labels: torch.Tensor, scale: float = 1.0
) -> torch.Tensor:
    """All parameters' gradients as one vector. Each parameter keeps its own too."""
    model.zero_grad()
    output = model(inputs)
    if model.entry.output == "logits":
        loss = torch.nn.functional.cross_entropy(output.flatten(0, -2), labels.flatten())
    else:
        loss = torch.nn.functional.mse_loss(output, labels)
    (loss * scale).backward()
    return torch.cat([p.grad.ravel() for p in model.parameters() if p.grad is not None]) / scale


def main(name: str, folder: Path) -> None:
    entry = SOURCES[name]
    batches = [entry.feeds(entry.repo, held_out) for held_out in (False, True)]
    names = list(batches[0])
    model = Wrapper(entry, names).float().eval()
    tensors = [[*map(torch.from_numpy, feeds.values())] for feeds in batches]
    outputs = [model(inputs) for inputs in tensors]
    for index, (feeds, output) in enumerate(zip(batches, outputs, strict=True)):
        feeds["labels"] = labels_for(entry, feeds, output, bool(index))
        np.savez(folder / f"batch{index}.npz", **feeds)
    gradient(model, tensors[0], torch.from_numpy(batches[0]["labels"]))
    path = folder / "model.onnx"
    with torch.no_grad():
        torch.onnx.export(
            model,
            (tensors[0],),
            path,
            input_names=names,
            output_names=[entry.output],
            dynamic_shapes=([dict(AXES.get(key, AXES["input_ids"])) for key in names],),
            opset_version=OPSET,
            external_data=False,
            optimize=False,  # which would fold norms into convolutions, and transpose weights
            verbose=False,
        )
    read = {value for node in onnx.load(path).graph.node for value in node.input}
    gradients = {}
    for parameter in model.parameters():
        if parameter.grad is not None:  # a tied weight has several names, of which one is read
            aliases = [
                k for k, p in model.named_parameters(remove_duplicate=False) if p is parameter
            ]
            (key,) = read.intersection(aliases)
            gradients[key] = parameter.grad.numpy()
    np.savez(folder / "gradients.npz", **gradients)  # last, so that it marks a whole folder


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
