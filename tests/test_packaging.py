"""What a wheel holds. scripts/check_install.sh installs one and runs it."""

import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

import ampc
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_it_adds_only_ampc(wheel):
    tops = {name.partition("/")[0] for name in wheel.namelist()}
    assert tops == {"ampc", f"ampc-{ampc.__version__}.dist-info"}


def test_it_ships_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "ampc").rglob("*") if path.is_file())
    own = {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    needed = (
        "py.typed",
        "targets/cuda/kernels.json",
        "graph/runtime_ops.json",
        "report/assets/chart.js",
    )
    assert {f"ampc/{name}" for name in needed} <= own <= set(wheel.namelist())


def test_it_installs_the_command(wheel):
    points = wheel.read(f"ampc-{ampc.__version__}.dist-info/entry_points.txt").decode()
    assert "ampc = ampc.cli:script" in points
