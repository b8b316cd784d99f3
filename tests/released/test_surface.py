"""Programs that were written against a release keep working."""

import json
from pathlib import Path

import pytest

import ampc
from tests.released.surface import MODELS, describe, signature

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
DERIVED = {("target", "None")}
"""Defaults that now follow from other arguments. A test below holds each to its old value."""


def broken_calls(old, new):
    """Why some call that fits the signature ``old`` would fail, or differ, with ``new``."""
    if old is None:
        return []
    if new is None:
        return ["it cannot be called"]
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    faults = []
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            faults += [f"*{name} is gone"] * all(kind != other for _, other, _ in new)
        elif name not in now:
            faults.append(f"{name} is gone")
        elif kind in POSITIONAL and now[name][:2] != (place, kind):
            faults.append(f"{name} has moved")
        elif default not in (None, now[name][2]) and (name, now[name][2]) not in DERIVED:
            faults.append(f"{name} defaults to {now[name][2]}, not {default}")
    added = [row for row in new if row[0] not in {name for name, _, _ in old}]
    required = [name for name, kind, default in added if not (default or kind.startswith("VAR_"))]
    return faults + [f"{name} is required" for name in required]


def test_the_surface_has_only_grown(release, tmp_path):
    old, new = json.loads(Path("surface.json").read_text()), describe(tmp_path)
    faults = []
    for section, table in old.items():
        for name, before in table.items():
            if name not in new[section]:
                faults.append(f"{section}: {name} is gone")
            elif section == "names":
                faults += [f"{name}: {why}" for why in broken_calls(before, new[section][name])]
            elif lost := set(before) - set(new[section][name]):
                faults.append(f"{section} of {name}: {sorted(lost)} are gone")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_the_target_is_still_cuda_by_default(device):
    model = MODELS / "mlp.onnx"
    step = ampc.decorate(ampc.optim.SGD()).minimize(model, loss="cross_entropy:logits")
    assert step.report.target == ampc.convert(model, device=device).report.target == "cuda"


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: None, None),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda a, d=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=3: None, "c defaults to 3, not 2"),
        (lambda a, b=1, *, c=2, d: None, "d is required"),
    ],
)
def test_a_changed_signature_is_noticed(new, fault):
    old = signature(lambda a, b=1, *, c=2: None)
    assert broken_calls(old, signature(new)) == ([fault] if fault else [])
