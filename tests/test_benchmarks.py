"""The benchmark's bookkeeping. Its measurements need the peers, and belong to `make bench`."""

import sys

import numpy as np
import pytest

from benchmarks import __main__ as driver
from benchmarks import gradients
from benchmarks.harness import Bench
from benchmarks.results import FAILED, Result, replace_between_markers, section_text


def test_a_target_quotes_its_misses_or_else_its_worst_figure():
    result = Result()
    result.at_most("ratio", 1, {"a": 0.5, "b": 1}, ".1f")
    result.at_most("ratio", 1, {"a": 1.5, "b": 0.5, "c": FAILED / 2}, ".1f")
    result.at_least("share", 0.9, {"a": 1, "b": 0.95}, ".2f")
    result.at_least("share", 0.9, FAILED)
    assert [(target.measured, target.met) for target in result.targets] == [
        ("1.0 (b)", True),
        ("1.5 (a), fails (c)", False),
        ("0.95 (b)", True),
        ("fails", False),
    ]


def test_stored_results_replace_their_own_section_alone(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_bytes(driver.PAGE.read_bytes())
    monkeypatch.setattr(driver, "PAGE", page)
    result = Result([r"a \1 table"], machine="a laptop")
    result.at_most("ratio", 1, 2)
    result.save(tmp_path / "scale.json")
    before = page.read_text(encoding="utf-8")
    driver.render(tmp_path)
    after = page.read_text(encoding="utf-8")
    assert section_text(result) in after
    assert "**missed**" in section_text(result)
    blanked = [replace_between_markers(text, "scale", "") for text in (before, after)]
    assert blanked[0] == blanked[1]
    assert all(f"<!-- begin {name} -->" in after for name in driver.SECTIONS)


def test_the_machine_is_named_once(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_bytes(driver.PAGE.read_bytes())
    monkeypatch.setattr(driver, "PAGE", page)
    assert page.read_text(encoding="utf-8").count("Machine:") == 1
    for name in driver.SECTIONS:
        Result(machine="a laptop").save(tmp_path / f"{name}.json")
    driver.render(tmp_path)
    after = page.read_text(encoding="utf-8")
    assert after.count("Machine:") == after.count("Machine: a laptop.") == 1


@pytest.mark.parametrize("megabytes", [0, 80])
def test_peak_memory_is_the_commands_own(tmp_path, megabytes):
    bench = Bench(tmp_path, tmp_path, tmp_path, [], reuse_peers=False)
    run = bench.run([sys.executable, "-S", "-c", f"b'x' * {megabytes} * 10**6"])
    assert megabytes < run.peak_mb < megabytes + 40
    assert np.isnan(bench.run([sys.executable, "-S", "-c", "raise SystemExit(3)"]).cpu_s)


@pytest.mark.parametrize(
    ("error", "cosine", "torch_noise", "met"),
    [
        (9e-4, 0.991, [], True),
        (9e-4, 0.991, [1e-6, 0.9999], True),
        (2e-3, 0.987, [], False),
        (5e-3, 0.987, [3e-3, 0.986], True),
        (7e-3, 0.985, [3e-3, 0.986], False),
    ],
)
def test_gradient_targets_give_way_to_pytorchs_own_noise(error, cosine, torch_noise, met):
    figures = gradients.Figures(1, error, [1, cosine], torch_noise=torch_noise)
    assert [target.met for target in gradients.tabulate({"a": figures}).targets[:2]] == [met] * 2
