import shlex

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import ampc
from ampc import optim
from ampc.step.step import Step
from models import samples
from tests.helpers import TRAINING_GRAPHS

JOINT = TRAINING_GRAPHS / "torch_joint" / "mlp"
LOSS = ("--loss", "cross_entropy:logits")
CONFIG = """
loss = "cross_entropy:logits"
label_smoothing = 0.1
level = "O2"
freeze = ["fc1.bias"]
weights = "start.npz"
probe = false
master_grad = true
init_loss_scaling = 128
decr_every_n_nan_or_inf = 2

[op_lists]
fp32 = ["Relu"]

[optimizer]
kind = "momentum"
learning_rate = 0.5
use_nesterov = true
weight_decay = { kind = "l1", coeff = 0.01 }
grad_clip = { kind = "value", min = -1.0, max = 2.0 }

[[optimizer.parameters]]
params = ["fc2.*"]
learning_rate = 0.1
momentum = 0.5
"""
FLAGS = shlex.split("""
    --loss cross_entropy:logits --label-smoothing 0.1 --level O2 --freeze fc1.bias
    --weights start.npz --no-probe --master-grad --init-loss-scaling 128
    --decr-every-n-nan-or-inf 2 --fp32 Relu --optimizer momentum --lr 0.5 --nesterov
    --l1-decay 0.01 --clip-value -1,2 --group "fc2.* lr=.1 momentum=0.5"
""")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(samples.mlp(), "mlp.onnx")
    onnx.save(samples.digits(), "digits.onnx")
    np.savez("start.npz", **{"fc2.bias": np.ones(10)})
    (tmp_path / "config.toml").write_text(CONFIG)
    return tmp_path


def contents(folder, stem):
    return [(folder / f"{stem}{suffix}").read_bytes() for suffix in (".onnx", ".safetensors")]


def test_the_summary_lists_what_is_trained(cli):
    status, text, errors = cli("compile", "mlp.onnx", "-o", "s.onnx", *LOSS, "--freeze", "fc1.bias")
    assert (status, errors) == (0, "")
    rows = [line.split()[0] for line in text.splitlines() if line.lstrip().startswith("fc")]
    assert rows == ["fc1", "fc1.weight", "fc2", "fc2.weight", "fc2.bias"]
    for line in ("frozen    'fc1.bias'", "adamw at a rate of 0.001", "dynamic, from 65536"):
        assert line in text
    assert "float16 at O1" in text


def test_json(cli):
    weights = ("--weights", JOINT / "reference.npz")
    result = cli("compile", JOINT / "joint.onnx", "-o", "s.onnx", *weights, "--json").json
    assert result["parameters"]["fc1.weight"] == [32, 16]
    assert result["inputs"] == ["input", "labels"]
    assert result["fingerprint"] == Step.load(result["output"]).manifest.fingerprint
    assert result["low_share"] == 1


def test_flags_a_config_file_a_pipeline_and_python_give_the_same_bytes(cli, folder):
    assert cli("compile", "mlp.onnx", "-o", "flags.onnx", *FLAGS).status == 0
    assert cli("compile", "mlp.onnx", "-o", "config.onnx", "--config", "config.toml").status == 0
    (folder / "p.toml").write_text(cli("compile", "mlp.onnx", *FLAGS, "--print-pipeline").stdout)
    assert cli("run-passes", "mlp.onnx", "-o", "passes.onnx", "--passes", "p.toml").status == 0
    optimizer = optim.Momentum(
        0.5,
        use_nesterov=True,
        weight_decay=optim.L1Decay(0.01),
        grad_clip=optim.ClipGradByValue(min=-1, max=2),
        parameters=[{"params": ["fc2.*"], "learning_rate": 0.1, "momentum": 0.5}],
    )
    ampc.decorate(
        optimizer,
        ampc.OpLists(fp32=["Relu"]),
        level="O2",
        master_grad=True,
        init_loss_scaling=128,
        decr_every_n_nan_or_inf=2,
    ).minimize(
        "mlp.onnx", LOSS[1], "start.npz", freeze=["fc1.bias"], label_smoothing=0.1, probe=False
    ).save("python.onnx")
    for stem in ("config", "passes", "python"):
        assert contents(folder, stem) == contents(folder, "flags"), stem


def test_flags_replace_the_config_file(cli):
    flags = ("--config", "config.toml", "--lr", 0.25, "--level", "O0", "--json")
    result = cli("compile", "mlp.onnx", "-o", "s.onnx", *flags).json
    assert (result["optimizer"], result["learning_rate"], result["level"]) == (
        "momentum",
        0.25,
        "O0",
    )


def test_update_alone_runs_what_it_needs(cli):
    assert cli("run-passes", "digits.onnx", "-o", "s.onnx", "--passes", "update").status == 0
    trainer, feeds = ampc.Trainer("s.onnx", device="cpu"), samples.labelled_feeds("digits")
    assert trainer.step(feeds).loss > trainer.step(feeds).loss


def test_warnings_are_shown_once(cli):
    flags = ("--level", "O2", "--no-master-weight", "--dtype", "bf16", "--dynamic-loss-scaling")
    outcome = cli("compile", "digits.onnx", "-o", "s.onnx", *flags)
    assert outcome.status == 0
    assert [outcome.stderr.count(words) for words in ("master weights", "turned off")] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "does not exist"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "truncated"),
        ("config.toml", "not an ONNX model"),
        ("info.onnx", "training_info"),
        ("digits.onnx --loss los", "did you mean 'loss'"),
        ("mlp.onnx", "to add a loss, give cross_entropy:logits"),
        ("mlp.onnx --loss mse", "as in mse:logits"),
        ("mlp.onnx --loss mse:logit", "did you mean 'logits'"),
        ("mlp.onnx --loss crossentropy:logits", "did you mean 'cross_entropy'"),
        ("mlp.onnx --loss logits", "not a scalar"),
        ("mlp.onnx --loss mse:logits --label-smoothing 0.1", "need the loss cross_entropy"),
        ("mlp.onnx --loss cross_entropy:logits --label-smoothing 2", "from 0 to 1"),
        ("digits.onnx --loss labels", "not a float tensor"),
        ("digits.onnx --grad fc1.bias=d_hiden", "did you mean 'd_hidden'"),
        ("digits.onnx --grad fc1.bais=d_hidden", "did you mean 'fc1.bias'"),
        ("digits.onnx --grad fc1.bias=d_hidden", "but 'fc1.bias' is"),
        ("digits.onnx --grad fc1.bias", "joined by '='"),
        ("digits.onnx --state fc1.bias=nothing", "is no output"),
        ("joint.onnx", "no starting value for 'fc1.weight'"),
        ("digits.onnx --weights missing.npz", "does not exist"),
        ("digits.onnx --optimizer adamax", "did you mean 'adam"),
        ("digits.onnx --optimizer sgd --beta1 0.5", "unknown key 'beta1'"),
        ("digits.onnx --lr -1", "learning_rate must be"),
        ("digits.onnx --incr-ratio 1", "incr_ratio must be above 1"),
        ("digits.onnx --level O3", "unknown level"),
        ("digits.onnx --clip-norm 1 --clip-global-norm 1", "cannot be used together"),
        ("digits.onnx --clip-value 1,2,3", "MAX or MIN,MAX"),
        ("digits.onnx --group lr=2", "needs 'params'"),
        ("digits.onnx --config mlp.onnx", "config mlp.onnx is not"),
        ("digits.onnx --config typo.toml", "did you mean 'level'"),
    ],
)
def test_bad_input_gets_one_message(cli, folder, arguments, message):
    model = samples.digits()
    (folder / "empty.onnx").touch()
    (folder / "cut.onnx").write_bytes(model.SerializeToString()[:500])
    (folder / "joint.onnx").write_bytes((JOINT / "joint.onnx").read_bytes())
    (folder / "typo.toml").write_text('levle = "O1"')
    model.training_info.add()
    onnx.save(model, "info.onnx")
    before = set(folder.iterdir())
    status, text, errors = cli("compile", *arguments.split(), "-o", "s.onnx")
    assert (status, text, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("output", ["digits.onnx", "start.onnx"])
def test_no_input_is_written_over(cli, folder, output):
    save_file({"fc2.bias": np.ones(10)}, "start.safetensors")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    outcome = cli("compile", "digits.onnx", "-o", output, "--weights", "start.safetensors")
    assert (outcome.status, "refusing to write over" in outcome.stderr) == (2, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_step_is_not_compiled_again(cli):
    assert cli("compile", "digits.onnx", "-o", "s.onnx", "--level", "O0").status == 0
    assert "a training step already" in cli("compile", "s.onnx", "-o", "t.onnx").stderr
