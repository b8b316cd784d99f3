import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file

import ampc
from ampc.graph.tensors import convert_array
from ampc.trainer.ranks import Ranks
from tests.helpers import ROOT, relative_error
from tests.runtime.steps import batch, compiled, same_bits

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="needs the mpich package's mpiexec")

FAILING_ON_RANK_1 = """
import os, sys
from ampc.cli import main
from ampc.data.dataset import Dataset

take = Dataset.take
def failing(self, rows):
    if os.environ["PMI_RANK"] == "1" and len(rows) > 1:
        raise OSError("the disk is gone")
    return take(self, rows)
Dataset.take = failing
sys.exit(main(sys.argv[1:]))
"""


def on_two_ranks(*arguments):
    command = [MPIEXEC, "-launcher", "fork", "-n", "2", sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = on_two_ranks("-m", "mpi4py", "-m", "tests.runtime.on_two_ranks", folder)
    assert job.returncode == 0, job.stderr
    assert not (folder / "checkpoint1").exists()
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


@pytest.fixture
def job(tmp_path):
    compiled(optimizer=ampc.optim.Momentum(0.1), level="O0").save(tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **batch(33))  # the last batch has a row for only one rank
    data = ["--data", tmp_path / "data.npz", "--eval-data", tmp_path / "data.npz"]
    return ["train", tmp_path / "step.onnx", *data, "--batch-size", 16, "--device", "cpu"]


@needs_mpi
@pytest.mark.parametrize(
    ("name", "tolerance", "width"),
    [("O0", 1e-5, 4), ("float16", 3e-3, 2), ("bfloat16", 3e-2, 2), ("master_grad", 3e-3, 4)],
)
def test_two_ranks_match_one_process_and_each_other(seen, name, tolerance, width):
    first, second = seen[0][name], seen[1][name]
    assert same_bits(first["shared"], second["shared"])
    assert first["losses"] == second["losses"]
    shared, alone = (
        {name: array - first["start"][name] for name, array in first[kind].items()}
        for kind in ("shared", "alone")
    )
    assert relative_error(shared, alone) < tolerance
    np.testing.assert_allclose(*zip(*first["losses"], strict=True), rtol=tolerance)
    assert first["bytes_per_gradient"] == width


@needs_mpi
def test_both_ranks_skip_when_one_overflows_and_both_hear_of_a_bad_batch(seen):
    for rank in seen:
        assert (rank["overflow"].found_inf, rank["overflow"].loss_scale) == (True, 64)
        assert rank["error"].startswith("rank 1: the batch lacks the input 'labels'")
        assert same_bits(rank["after"], rank["start"])


@needs_mpi
def test_all_state_agrees_and_only_the_leader_needs_the_checkpoint(seen):
    for rank in seen:
        assert same_bits(rank["state"], seen[0]["state"])
        assert same_bits(rank["loaded"], seen[0]["state"])


@needs_mpi
def test_ranks_draw_different_masks(seen):
    assert len(set(seen[0]["masked"])) == 2


@needs_mpi
def test_the_command_shards_batches(cli, job, tmp_path):
    options = ["--epochs", 2, "--json", "--checkpoint"]
    alone = cli(*job, *options, tmp_path / "alone").json
    run = on_two_ranks("-m", "ampc", *job, "--micro-batches", 2, *options, tmp_path / "shared")
    assert run.returncode == 0, run.stderr
    shared = json.loads(run.stdout)  # which only one rank may have printed
    assert (shared["ranks"], shared["steps"], alone["steps"]) == (2, 6, 6)
    for key in ("metrics", "perplexity"):
        assert shared["evaluation"].pop(key) == alone["evaluation"].pop(key)
    assert shared["evaluation"] == pytest.approx(alone["evaluation"], rel=1e-5)
    states = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("shared", "alone"))
    assert relative_error(*states) < 1e-5


@needs_mpi
def test_a_rank_that_fails_ends_the_job(job):
    run = on_two_ranks("-c", FAILING_ON_RANK_1, *job)
    assert run.returncode != 0
    assert [line for line in run.stderr.splitlines() if "error:" in line] == [
        "error: the disk is gone"
    ]


def test_mpi4py_is_needed_under_mpiexec_and_only_there(cli, job, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert Ranks.of_launcher().size == 1
    assert cli(*job).status == 0
    monkeypatch.setenv("PMI_SIZE", "2")
    run = cli(*job)
    assert run.status == 2
    assert "needs mpi4py" in run.stderr


class Echo:
    """Three ranks, of which the second holds what the first does and the third nothing valid."""

    def Get_rank(self):
        return 0

    def Get_size(self):
        return 3

    def allgather(self, item):
        return [item] * 3

    def Alltoall(self, outgoing, incoming):
        self.sent = outgoing.copy()
        incoming[:2], incoming[2] = outgoing[0], 0xFF

    def Allgather(self, shard, whole):
        whole[0], whole[1:] = shard, self.sent[1:]


@pytest.mark.parametrize("size", [1, 9, 2**19 + 7])
@pytest.mark.parametrize("wire", ["FLOAT", "FLOAT16", "BFLOAT16"])
def test_an_average_rounds_as_numpy_does_and_ignores_a_rank_without_rows(wire, size):
    random, wire = np.random.default_rng(0), ir.DataType[wire]
    array = (random.standard_normal(size) * 10.0 ** random.uniform(-9, 6, size)).astype("f4")
    array[1:4] = [np.inf, np.nan, 65520][: size - 1]
    expected = convert_array(array, wire).astype("f4")
    Ranks(Echo()).average(array, [0.5, 0.5, 0], wire)
    np.testing.assert_array_equal(array, expected)
