"""The code of docs/web.md, as it is written, served from this machine."""

import functools
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import ampc
from tests.browser import chromium
from tests.helpers import ROOT, doc_blocks

PAGE = "docs/web.md"
HERE = Path(__file__).parent
SITE = Path("build/web")
# Optimizing the library's 28 MB of WebAssembly would take minutes.
V8_FLAGS = ("--liftoff-only", "--wasm-lazy-compilation")

pytestmark = pytest.mark.slow


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves the page's files, and gives their address."""
    if not (HERE / "node_modules" / "onnxruntime-web").is_dir():
        pytest.skip("onnxruntime-web is not installed; 'make test-slow' installs it with npm")
    monkeypatch.chdir(tmp_path)
    Path("models").symlink_to(ROOT / "models")
    SITE.mkdir(parents=True)
    (SITE / "node_modules").symlink_to(HERE / "node_modules")
    for name, language in (("train.mjs", "js"), ("index.html", "html")):
        (text,) = doc_blocks(PAGE, language)
        (SITE / name).write_text(text, encoding="utf-8")
    handler = functools.partial(Quiet, directory=SITE.resolve())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def compile_step(settings, model="conv"):
    (code,) = doc_blocks(PAGE)
    assert 'level="O2"' in code
    exec(code.replace('level="O2"', settings).replace("models/conv", f"models/{model}"), {})


def on_node(site, provider, steps):
    script = shutil.copy(HERE / "on_node.mjs", SITE)
    command = ["node", *V8_FLAGS, script, site, provider, str(steps)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()


def trainers_outcomes(device, steps):
    trainer, batch = ampc.Trainer(SITE / "step.onnx", device), dict(np.load("models/conv.npz"))
    return [trainer.step(batch) for _ in range(steps)]


def assert_learns_alike(lines, expected, tolerance):
    outcomes = [json.loads(line) for line in lines]
    assert [(o["skipped"], o["scale"]) for o in outcomes] == [
        (o.found_inf, o.loss_scale) for o in expected
    ]
    losses = [outcome["loss"] for outcome in outcomes]
    assert losses == pytest.approx([outcome.loss for outcome in expected], rel=tolerance)
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize(
    ("query", "level", "tolerance"),
    [("?on=wasm", "O2", 2e-2), ("", "O0", 1e-3)],
    ids=["wasm", "webgpu"],
)
def test_the_page_trains_in_a_browser(site, query, level, tolerance):
    compile_step(f'level="{level}"')
    count_dispatches = """{
        const encoder = GPUComputePassEncoder.prototype, dispatch = encoder.dispatchWorkgroups;
        encoder.dispatchWorkgroups = function (...sizes) {
            window.dispatches = (window.dispatches ?? 0) + 1;
            return dispatch.apply(this, sizes);
        };
    }"""
    with chromium("--enable-unsafe-webgpu", f"--js-flags={','.join(V8_FLAGS)}") as browser:
        page = browser.new_page()
        page.add_init_script(count_dispatches)
        page.add_init_script("addEventListener('error', (event) => window.failure = event.message)")
        page.goto(f"{site}/{query}")
        page.wait_for_function("window.failure || /done/.test(log.textContent)", timeout=240_000)
        assert page.evaluate("window.failure") is None
        assert (page.evaluate("window.dispatches ?? 0") > 300) == (not query)
        *lines, _ = page.text_content("#log").splitlines()
    assert_learns_alike(lines, trainers_outcomes("cpu", 30), tolerance)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_step_with_dropout_trains_though_the_library_lacks_that_kernel(site, level):
    compile_step(f'level="{level}"', "mlp")
    losses = [json.loads(line)["loss"] for line in on_node(site, "wasm", 30)]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.webgpu
def test_the_module_backs_off_and_learns_in_real_fp16(site):
    compile_step('level="O2", init_loss_scaling=2**30')
    expected = trainers_outcomes("webgpu", 45)
    assert expected[0].found_inf and not expected[-1].found_inf
    assert_learns_alike(on_node(site, "webgpu", 45), expected, 2e-2)


def test_the_page_names_the_version_that_is_tested():
    version = json.loads((HERE / "package.json").read_text())["dependencies"]["onnxruntime-web"]
    assert f"onnxruntime-web@{version}\n" in (ROOT / PAGE).read_text(encoding="utf-8")
