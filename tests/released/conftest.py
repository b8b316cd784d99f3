import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """Works in a copy of a release's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
