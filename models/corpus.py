"""Builds the corpus: nine real fp32 models, one of them exported twice, with realistic inputs.

    python -m models.corpus FOLDER [NAME...]

Each FOLDER/NAME gets model.onnx, feeds.npz to calibrate on, and held_out.npz: other sentences,
pictures or sounds. Only what is missing is made. It downloads the models from Hugging Face, and
needs the packages in benchmarks/requirements.txt.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]

OPSET = 20
FILES = ("model.onnx", "feeds.npz", "held_out.npz")
# Each pair is (for calibration, held out). Lengths differ, so that every batch has padding.
ENGLISH = (
    [
        "The film starts slowly, but its last half hour is the best thing I have seen this year.",
        "Dull and far too long.",
        "Engineers in Lisbon reopened the old bridge on Tuesday after eighteen months of repairs, "
        "and traffic was back to normal by the evening.",
        "Where is the nearest railway station?",
    ],
    [
        "Stir 250 grams of flour into the melted butter, then let the dough rest for an hour.",
        "What a wonderful surprise!",
        "Although the committee had promised a decision by March, its members could not agree on "
        "who should pay for the new hospital, so the vote was put off until the autumn.",
        "My brother never answers his phone.",
        "It rained.",
    ],
)
GERMAN = (
    [
        "Der Film beginnt langsam, aber die letzte halbe Stunde ist das Beste in diesem Jahr.",
        "Langweilig und viel zu lang.",
        "Ingenieure in Lissabon haben die alte Brücke am Dienstag wieder geöffnet.",
        "Wo ist der nächste Bahnhof?",
    ],
    [
        "250 Gramm Mehl in die geschmolzene Butter rühren und den Teig eine Stunde ruhen lassen.",
        "Was für eine wunderbare Überraschung!",
        "Der Ausschuss konnte sich nicht einigen, und die Abstimmung wurde verschoben.",
        "Mein Bruder geht nie ans Telefon.",
        "Es hat geregnet.",
    ],
)
# "The quick brown fox jumps over the lazy dog." and "Please call me when the train arrives."
PHONEMES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "plˈiːz kˈɔːl mˌiː wɛn ðə tɹˈeɪn ɚɹˈaɪvz.",  # noqa: RUF001
)
PROMPTS = (
    ["The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote in his log that"],
    ["The three primary colors of light are", "To bake a loaf of bread at home, you first need to"],
)
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT_AXES = {0: "batch", 1: "sequence"}
AXES = {
    "input_ids": TEXT_AXES,
    "attention_mask": TEXT_AXES,
    "decoder_input_ids": {0: "batch", 1: "target"},
    "pixel_values": {0: "batch"},
    "input_features": {},
}


def tokenize(repo: str, texts: Sequence[str], side: str = "right") -> Feeds:
    """One padded batch of token ids, with its attention mask."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(list(texts), padding=True, padding_side=side, return_tensors="np")
    return {key: np.asarray(batch[key], np.int64) for key in ("input_ids", "attention_mask")}


def sentences(repo: str, held_out: bool) -> Feeds:
    return tokenize(repo, ENGLISH[held_out])


def typed_sentences(repo: str, held_out: bool) -> Feeds:
    feeds = sentences(repo, held_out)
    return feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])}


def translations(repo: str, held_out: bool) -> Feeds:
    feeds = tokenize(repo, [f"translate English to German: {text}" for text in ENGLISH[held_out]])
    targets = tokenize(repo, GERMAN[held_out])["input_ids"]
    return feeds | {"decoder_input_ids": np.pad(targets[:, :-1], ((0, 0), (1, 0)))}  # starts with 0


def photos(repo: str, held_out: bool) -> Feeds:
    """scikit-learn's two photos. Held out are their left and right edges, mirrored and enlarged."""
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_image

    images = [load_sample_image(name) for name in ("china.jpg", "flower.jpg")]
    if held_out:
        images = [part[:, ::-1] for im in images for part in (im[-160:, :160], im[:160, -160:])]
    crops = [np.asarray(ImageOps.fit(Image.fromarray(image), (224, 224))) for image in images]
    pixels = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)}


def sound(repo: str, held_out: bool) -> Feeds:
    """Five seconds of a 100 Hz to 4 kHz chirp. Held out are twelve of a pulsing chord in noise."""
    from scipy.signal import chirp
    from transformers import WhisperFeatureExtractor

    rate = 16_000
    time = np.arange((12 if held_out else 5) * rate) / rate
    if held_out:
        chord = sum(np.sin(2 * np.pi * pitch * time) for pitch in (220, 277, 330, 880))
        audio = 0.1 * chord * np.sin(3 * time) + np.random.default_rng(0).normal(0, 0.01, time.size)
    else:
        audio = 0.3 * chirp(time, f0=100, t1=5, f1=4000)
    mel = WhisperFeatureExtractor.from_pretrained(repo)(audio, sampling_rate=rate)
    return {"input_features": np.asarray(mel["input_features"], np.float32)}


def phonemes(repo: str, held_out: bool) -> Feeds:
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(repo, f"{VOICE}.json")).read_text(encoding="utf-8"))
    symbols = "_".join(f"^{PHONEMES[held_out]}$")  # start, end, and a pad between phonemes
    ids = [number for symbol in symbols for number in config["phoneme_id_map"][symbol]]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        # Noise, length, duration noise. Zero noise makes the output repeatable.
        "scales": np.array([0.0, 1.0, 0.0], np.float32),
    }


def prompts(repo: str, held_out: bool) -> Feeds:
    """A decoder's first step: prompts that are padded on the left, and an empty cache."""
    from transformers import AutoConfig

    feeds, config = tokenize(repo, PROMPTS[held_out], "left"), AutoConfig.from_pretrained(repo)
    feeds["position_ids"] = np.maximum(feeds["attention_mask"].cumsum(1) - 1, 0)
    shape = (len(PROMPTS[held_out]), config.num_key_value_heads, 0, config.head_dim)
    names = cache_names("past_key_values", config.num_hidden_layers)
    return feeds | dict.fromkeys(names, np.zeros(shape, np.float32))


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def run(path: Path, feeds: Feeds) -> list[np.ndarray]:
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


@dataclass(frozen=True)
class Published:
    """A model that its publisher exported."""

    repo: str
    feeds: Callable[[str, bool], Feeds]
    file: str

    def write(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(self.repo, self.file), path)


@dataclass(frozen=True)
class Exported:
    """One output of a transformers model, exported here and compared with PyTorch."""

    repo: str
    feeds: Callable[[str, bool], Feeds]
    loader: str
    output: str = "logits"
    part: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        import torch
        import transformers

        entry, feeds = self, self.feeds(self.repo, False)
        loaded = getattr(transformers, self.loader).from_pretrained(self.repo)

        class Wrapper(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = loaded.get_submodule(entry.part)

            def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
                inputs = dict(zip(feeds, tensors, strict=True))
                return self.model(**inputs, **entry.options)[entry.output]

        wrapper, tensors = Wrapper().float().eval(), [*map(torch.from_numpy, feeds.values())]
        with torch.no_grad():
            expected = wrapper(tensors).numpy()
            torch.onnx.export(
                wrapper,
                (tensors,),
                path,
                input_names=list(feeds),
                output_names=[self.output],
                dynamic_shapes=([dict(AXES[name]) for name in feeds],),
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        require_close(self.repo, run(path, feeds)[0], expected)


@dataclass(frozen=True)
class ExportedWithCache:
    """A language model that takes its past keys and values, and returns the present ones."""

    repo: str
    feeds: Callable[[str, bool], Feeds]
    dynamo: bool
    """Whether PyTorch's default exporter is used, or the one that is based on TorchScript."""

    def write(self, path: Path) -> None:
        import torch
        import transformers

        loaded = transformers.AutoModelForCausalLM.from_pretrained(self.repo)

        class Wrapper(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = loaded

            def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
                ids, mask, positions, *past = tensors
                cache = transformers.DynamicCache(config=loaded.config)
                for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
                    layer.lazy_initialization(keys, values)
                    layer.keys, layer.values = keys, values
                logits = self.model(ids, mask, positions, cache, use_cache=True).logits
                return [logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))]

        wrapper, feeds = Wrapper().float().eval(), self.feeds(self.repo, True)
        first = [*map(torch.from_numpy, feeds.values())]
        # An exporter takes sizes of 0 and 1 for fixed, so it is shown a later step of 3 tokens.
        axes = [TEXT_AXES, {0: "batch", 1: "total"}, TEXT_AXES]
        axes += [{0: "batch", 2: "past"}] * (len(feeds) - 3)
        outputs = ["logits", *cache_names("present", loaded.config.num_hidden_layers)]
        if self.dynamo:
            dynamic: dict[str, Any] = {"dynamic_shapes": ([*map(dict, axes)],)}
        else:
            grown = {name: {0: "batch", 2: "total"} for name in outputs} | {"logits": TEXT_AXES}
            dynamic = {"dynamic_axes": dict(zip(feeds, axes, strict=True)) | grown}
        with torch.no_grad():
            ids, mask, positions = first[:3]
            later = [ids[:, -3:], torch.cat([mask, mask[:, -3:]], 1), positions[:, -3:] + 3]
            later = [tensor.contiguous() for tensor in later] + wrapper(first)[1:]
            torch.onnx.export(
                wrapper,
                (later,),
                path,
                input_names=list(feeds),
                output_names=outputs,
                opset_version=OPSET,
                dynamo=self.dynamo,
                external_data=False,
                verbose=False,
                **dynamic,
            )
            for tensors in (first, later):
                arrays = {name: t.numpy() for name, t in zip(feeds, tensors, strict=True)}
                last = (slice(None), -1)  # what a padded position holds is up to the kernel
                expected = wrapper(tensors)[0].numpy()
                require_close(self.repo, run(path, arrays)[0][last], expected[last])


def require_close(repo: str, exported: np.ndarray, expected: np.ndarray) -> None:
    error = np.linalg.norm(exported - expected) / np.linalg.norm(expected)
    if not error < 1e-3:
        raise RuntimeError(f"{repo}: the export differs from PyTorch by {error:.2e}")


NO_CACHE = {"use_cache": False}
CORPUS: dict[str, Published | Exported] = {
    "minilm": Published("Xenova/all-MiniLM-L6-v2", typed_sentences, "onnx/model.onnx"),
    "distilbert-sst2": Exported(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        sentences,
        "AutoModelForSequenceClassification",
    ),
    "distilgpt2": Exported(
        "distilbert/distilgpt2", sentences, "AutoModelForCausalLM", options=NO_CACHE
    ),
    "flan-t5-small": Exported(
        "google/flan-t5-small", translations, "AutoModelForSeq2SeqLM", options=NO_CACHE
    ),
    "resnet50": Exported("microsoft/resnet-50", photos, "AutoModelForImageClassification"),
    "dinov2-small": Exported("facebook/dinov2-small", photos, "AutoModel", "last_hidden_state"),
    "whisper-tiny": Exported(
        "openai/whisper-tiny", sound, "WhisperModel", "last_hidden_state", part="encoder"
    ),
    "piper": Published("rhasspy/piper-voices", phonemes, VOICE),
}
DECODERS = {
    "smollm2": ExportedWithCache("HuggingFaceTB/SmolLM2-135M", prompts, dynamo=True),
    "smollm2-legacy": ExportedWithCache("HuggingFaceTB/SmolLM2-135M", prompts, dynamo=False),
}
"""They are judged by what they generate, which the benchmark does in a section of its own."""
ENTRIES: dict[str, Published | Exported | ExportedWithCache] = {**CORPUS, **DECODERS}


def build(name: str, folder: Path) -> None:
    """Each file is checked under another name first, so one that exists is whole."""
    import onnx

    entry = ENTRIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    for target in (folder / file for file in FILES if not (folder / file).exists()):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, target.name)
            if target.suffix == ".onnx":
                entry.write(draft)
                onnx.checker.check_model(draft, full_check=True)
            else:
                feeds = entry.feeds(entry.repo, target.stem == "held_out")
                if not all(np.isfinite(out).all() for out in run(folder / FILES[0], feeds)):
                    raise RuntimeError(f"{name} is not finite on {target.name}")
                np.savez(draft, **feeds)
            draft.replace(target)
        print(f"wrote {target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ENTRIES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ENTRIES):
        parser.error(f"unknown model {min(unknown)!r}; choose from {', '.join(ENTRIES)}")
    for name in arguments.names or ENTRIES:
        build(name, arguments.folder / name)


if __name__ == "__main__":
    main()
