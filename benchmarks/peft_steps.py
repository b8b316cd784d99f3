"""usage: python -m benchmarks.peft_steps (prepare | train | logits) FOLDER [ADAPTER]

LoRA on SmolLM2-135M with peft, in fp32. It runs in the peers' environment.

    prepare  writes the data, and the starting adapter
    train    trains from that adapter, and prints each step's loss
    logits   loads ADAPTER, and writes its logits for the held-out rows
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from benchmarks.lora_job import ALPHA, LENGTH, RANK, RATE, REPO, TARGETS, batches, orders


def base() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)


def tensors(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def prepare(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
    for name, seed, rows in (("train", 0, 20), ("held_out", 1, 4)):
        ids = np.array([tokenizer(text).input_ids[:LENGTH] for text in orders(rows, seed)])
        positions = np.broadcast_to(np.arange(LENGTH), ids.shape)
        arrays = {"attention_mask": np.ones_like(ids), "position_ids": positions}
        np.savez(folder / name, input_ids=ids, labels=ids, **arrays)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=list(TARGETS))
    peft.get_peft_model(base(), config).save_pretrained(folder / "start")


def train(folder: Path) -> None:
    model = peft.PeftModel.from_pretrained(base(), folder / "start", is_trainable=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    losses = []
    for batch in batches(folder):
        optimizer.zero_grad()
        loss = model(**tensors(batch), use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(json.dumps({"losses": losses}))


def logits(folder: Path, adapter: str) -> None:
    model, held_out = (
        peft.PeftModel.from_pretrained(base(), adapter),
        np.load(folder / "held_out.npz"),
    )
    with torch.no_grad():
        np.save(folder / "peft_logits.npy", model(**tensors(dict(held_out))).logits.numpy())


if __name__ == "__main__":
    action, folder, *others = sys.argv[1:]
    {"prepare": prepare, "train": train, "logits": logits}[action](Path(folder), *others)
