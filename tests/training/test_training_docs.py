"""The documented training code, run as it is written."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ampc.step import manifest
from models import samples
from tests.helpers import ROOT, doc_blocks


def blocks(page, language="python"):
    return doc_blocks(f"docs/{page}", language)


@pytest.fixture(autouse=True)
def beside_the_samples(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("mlp", "embedding"):
        onnx.save(samples.BUILDERS[name](), f"models/{name}.onnx")
    np.savez("models/mlp.npz", **samples.labelled_feeds("mlp", batch=32))


def test_a_saved_step_trains_without_ampc(cli):
    command = blocks("training.md", "sh")[0].splitlines()[-1]
    assert cli(*command.split()[1:]).status == 0
    (loop,) = (block for block in blocks("training.md") if "import onnxruntime" in block)
    assert len([line for line in loop.splitlines() if line]) <= 15
    script = f"import sys; sys.modules['ampc'] = None\n{loop}"  # importing ampc would fail
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert float(printed.splitlines()[-1]) < 0.3  # from about log(10)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("page", ["training.md", "step-format.md"])
def test_the_python_examples_run(page, tmp_path):
    namespace = {}
    for block in blocks(page):
        exec(block, namespace)
    assert (tmp_path / "build" / "step.safetensors").exists()


@pytest.mark.parametrize("page", ["losses.md", "optimizers.md"])
def test_the_python_examples_compile_a_step(page):
    namespace = {}
    for block in blocks(page):
        exec(block, namespace)
    assert namespace["step"].manifest.parameters


def test_the_configuration_example_compiles(cli, tmp_path):
    (tmp_path / "config.toml").write_text(blocks("training.md", "toml")[0])
    result = cli("compile", "models/mlp.onnx", "-o", "s.onnx", "--config", "config.toml", "--json")
    assert (result.json["optimizer"], result.json["loss_scale"]) == ("momentum", 1024)


def test_every_manifest_key_is_documented():
    text = (ROOT / "docs" / "step-format.md").read_text(encoding="utf-8")
    for table in (manifest.Manifest, manifest.Parameter, manifest.Objective, manifest.Frozen):
        assert [f.name for f in dataclasses.fields(table) if f"`{f.name}`" not in text] == []
