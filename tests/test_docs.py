"""The manual's examples, run as they are written, and its links."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, doc_blocks

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
# The benchmark runs the last.
NEEDS_A_DOWNLOAD = ("docs/tutorial.md", "docs/tutorial-lora.md", "docs/pytorch.md")
RUN_WITH_THEIR_TOPIC = tuple(
    f"docs/{name}.md" for name in ("training", "losses", "optimizers", "step-format", "trainer")
)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for folder in ("models", "passes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


def commands(page):
    for block in doc_blocks(page, "sh"):
        lines = block.replace("\\\n", " ").splitlines() if "hf download" not in block else []
        yield from (shlex.split(line, comments=True) for line in lines if line.startswith("ampc "))


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in NEEDS_A_DOWNLOAD and any(commands(page))]
)
def test_commands_succeed(page, cli):
    for words in commands(page):
        outcome = cli(*words[1:])
        assert outcome.status == 0, (words, outcome.stderr)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in NEEDS_A_DOWNLOAD + RUN_WITH_THEIR_TOPIC and doc_blocks(p)],
)
def test_python_examples_run(page):
    # In a process of their own, because some register passes and rules.
    done = subprocess.run([sys.executable, "-c", "".join(doc_blocks(page))], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
