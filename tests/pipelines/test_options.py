"""An option is declared once, and every way of giving it agrees."""

import inspect
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import ampc
from ampc.api.convert import conversion_pipeline
from ampc.api.decorate import Amp
from ampc.passes.registry import BUILT_IN, find_pass
from ampc.regress.suite import read_suite
from ampc.support.options.commands import CONVERT, DECORATE, MINIMIZE, OP_LISTS
from models import samples

CONV = samples.FOLDER / "conv.onnx"


def test_every_option_of_a_pass_is_offered_by_a_command():
    options = {name for found in BUILT_IN for name in find_pass(found).options}
    assert options - {*CONVERT, *DECORATE, *MINIMIZE, *OP_LISTS} == {"optimizer", "scaled"}
    assert set(DECORATE) <= set(inspect.signature(ampc.decorate).parameters)
    assert list(OP_LISTS) == list(inspect.signature(ampc.OpLists).parameters)


@pytest.mark.parametrize(
    ("function", "options"),
    [(ampc.convert, CONVERT), (ampc.decorate, DECORATE), (Amp.pipeline, MINIMIZE)],
)
def test_a_signature_has_the_defaults_of_the_options(function, options):
    for name, parameter in inspect.signature(function).parameters.items():
        if name in options and parameter.default is not None:
            assert parameter.default == options[name].default, name


def test_a_keyword_a_flag_and_a_key_give_one_pipeline(cli, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('[[models]]\nmodel = "a.onnx"\nheadroom = 8\nplacement = "FOLLOW"')
    flags = ["--headroom", "8", "--placement", "follow", "--device", "cpu", "--print-pipeline"]
    printed = cli("convert", CONV, *flags).stdout
    assert {"name": "calibrate", "headroom": 8, "device": "cpu"} in tomllib.loads(printed)["passes"]
    for pipeline in (
        conversion_pipeline(headroom=np.int64(8), placement="Follow", device="cpu"),
        read_suite(suite).entries[0].pipeline,
    ):
        assert tomllib.loads(pipeline.to_toml()) == tomllib.loads(printed)


@pytest.mark.parametrize(
    ("name", "option", "value", "must"),
    [
        ("calibrate", "headroom", 0.5, "a factor of at least 1"),
        ("calibrate", "headroom", True, "a factor of at least 1"),
        ("calibrate", "headroom", float("inf"), "a factor of at least 1"),
        ("measure", "tolerance", "0.1", "a number above 0"),
        ("measure", "tolerance", float("nan"), "a number above 0"),
        ("loss", "loss", 3, "a tensor's name or KIND:OUTPUT"),
        ("loss", "freeze", [1], "a list of strings"),
        ("backward", "scaled", "yes", "true or false"),
        ("scale-loss", "incr_ratio", 1 + 1e-9, "above 1"),
        ("scale-loss", "decr_ratio", 1 - 1e-9, "between 0 and 1"),
        ("scale-loss", "incr_every_n_steps", 2**31, "below 2**31"),
    ],
)
def test_a_bad_value_is_refused_before_any_pass_runs(name, option, value, must):
    ampc.ir_pass("early")(lambda model: pytest.fail("a pass ran"))
    message = re.escape(f"{option} must be {must}, not {value!r}")
    with pytest.raises(ampc.AmpcError, match=message):
        ampc.run_passes(CONV, ["early", {"name": name, option: value}])


def test_a_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(ampc.AmpcError, match="did you mean 'headroom'"):
        ampc.convert(CONV, hedroom=2)
    with pytest.raises(ampc.AmpcError, match="did you mean 'freeze'"):
        ampc.decorate("sgd").minimize(CONV, frieze=["w"])


def test_the_options_load_nothing_heavy():
    code = "import sys, ampc.support.options.commands; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"pydantic", b"numpy", b"onnx"} & set(loaded.split())
