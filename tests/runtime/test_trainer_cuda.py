"""The Trainer's CUDA path. On the null device kernels do nothing, but copies are real."""

import numpy as np
import onnx_ir as ir
import pytest

import ampc
from ampc.runtime.buffers import Buffer
from ampc.runtime.devices import emulating, resolve_device
from ampc.support.errors import AmpcError
from tests.conftest import has_real_gpu
from tests.helpers import relative_error
from tests.null_device import counters, gpus_touched
from tests.runtime.steps import batch, change, compiled, plain_mlp, rows_of, same_bits


def round_trips(folder, dtype):
    step = compiled(level="O2", dtype=dtype)
    on_cpu, on_cuda = ampc.Trainer(step, "cpu"), ampc.Trainer(step, "cuda")
    assert (on_cuda.device, on_cuda.emulated) == ("cuda", False)
    assert same_bits(on_cuda.parameters(), on_cpu.parameters())
    for seed in range(3):
        on_cpu.step(batch(seed=seed))
    on_cpu.save(folder / "cpu")
    on_cuda.load(folder / "cpu")
    on_cuda.save(folder / "cuda")
    low = step.manifest.parameters["fc1.weight"].low.tensor
    assert on_cuda._read(low).dtype.name == dtype
    return on_cuda._read(low).astype(np.float32), on_cpu._read(low)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_state_goes_to_the_device_and_comes_back(null_device, tmp_path, dtype):
    on_cuda, on_cpu = null_device.call(round_trips, tmp_path, dtype)
    np.testing.assert_array_equal(on_cuda, on_cpu)
    assert (tmp_path / "cuda").read_bytes() == (tmp_path / "cpu").read_bytes()


def traffic(dtype, packed):
    """The copies of one step and of one of three micro-batches, and the buffers that steps use."""
    optimizer = ampc.optim.AdamW(0.01, use_multi_tensor=packed)
    trainer = ampc.Trainer(compiled(optimizer=optimizer, level="O2", dtype=dtype), "cuda")
    copies, addresses = [], []
    for feeds in (batch(), [batch()] * 3):
        for _ in range(3):
            before = counters()
            trainer.step(feeds)
            addresses.append({buffer.value.data_ptr() for buffer in trainer._now.current.values()})
        copies.append({name: count - before[name] for name, count in counters().items()})
    assert {buffer.value.device_name() for buffer in trainer._now.current.values()} == {"cuda"}
    assert trainer.evaluate(batch()).rows == 8
    assert trainer.gradients(batch()).keys() == trainer.parameters().keys()
    return copies, addresses


@pytest.mark.parametrize(("dtype", "packed"), [("float16", False), ("bfloat16", True)])
def test_only_the_batch_and_a_few_scalars_cross(null_device, dtype, packed):
    (whole, split), addresses = null_device.call(traffic, dtype, packed)
    assert whole["launches"] > 10
    assert whole["copies_to_device"] == len(batch())
    assert whole["copies_to_host"] <= 3  # the loss, the flag and the scale
    assert split["copies_to_device"] <= 3 * (len(batch()) + 2)  # and two weights of the mean
    assert split["copies_to_host"] <= 3 * 2 + 2  # each loss and its denominator
    assert addresses[0].isdisjoint(addresses[1])
    assert addresses == addresses[:2] * 3


def test_cuda_without_a_gpu_says_what_is_missing():
    if has_real_gpu():
        assert ampc.Trainer(compiled(), "cuda").device == "cuda"
    else:
        with pytest.raises(AmpcError, match=r"CUDA is not available: .+"):
            ampc.Trainer(compiled(), "cuda")


def test_the_ranks_of_a_machine_take_its_gpus_in_turn(monkeypatch):
    monkeypatch.setattr("ampc.runtime.providers.cuda_gpu_count", lambda: 2)
    monkeypatch.setattr("ampc.runtime.providers.cuda_obstacle", lambda index: None)
    monkeypatch.setattr("os.cpu_count", lambda: 12)
    devices = [resolve_device("auto", "cuda", "float16", rank, 3) for rank in range(3)]
    assert [(device.index, device.threads) for device in devices] == [(0, 4), (1, 4), (0, 4)]


class SecondRank:
    """A communicator whose other rank does just as this one does."""

    def Get_rank(self):
        return 1

    def Get_size(self):
        return 2

    def allgather(self, item):
        return [item, item]

    def Alltoall(self, outgoing, incoming):
        incoming[...] = outgoing

    def Allgather(self, shard, whole):
        whole[...] = shard


def gpus_of_the_second_rank(folder):
    trainer = ampc.Trainer(folder / "step.onnx", "auto", comm=SecondRank())
    trainer.step([batch()] * 2)
    trainer.evaluate(batch())
    trainer.gradients(batch())
    trainer.diagnose(batch())
    trainer.save(folder / "checkpoint")
    trainer.export(folder / "model.onnx", "float16")
    return trainer.device, gpus_touched()


def test_a_rank_touches_only_its_own_gpu(null_devices, tmp_path):
    compiled(level="O2").save(tmp_path / "step.onnx")
    assert null_devices(gpus=2).call(gpus_of_the_second_rank, tmp_path) == ("cuda", [1])


def test_a_16_bit_buffer_on_the_cpu_holds_rounded_values():
    buffer = Buffer(emulating(), ir.DataType.BFLOAT16, (2,))
    buffer.write(np.array([1.001, 1.01], np.float32))
    assert buffer.read().tolist() == [1.0, 1 + 2**-7]


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        pytest.param("cuda", "float16", 2e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", 1e-1, marks=pytest.mark.gpu),
        pytest.param("webgpu", "float16", 5e-3, marks=pytest.mark.webgpu),
    ],
)
@pytest.mark.parametrize("parts", [1, 4])
def test_a_gpu_trains_as_the_emulation_does(device, dtype, tolerance, parts):
    model = plain_mlp()
    for node in model.graph.node:  # one Relu that rounds to the other side of 0 would cost 5%
        node.op_type = node.op_type.replace("Relu", "Tanh")
    step = compiled(model, ampc.optim.Momentum(0.1), level="O2", dtype=dtype, target=device)
    on_cpu, on_gpu = ampc.Trainer(step, "cpu"), ampc.Trainer(step, device)
    start = on_cpu.parameters()
    for seed in range(5):
        feeds = batch(32, seed)
        on_cpu.step(feeds)
        on_gpu.step(
            feeds if parts == 1 else [rows_of(feeds, slice(n, None, parts)) for n in range(parts)]
        )
    assert relative_error(change(on_gpu, start), change(on_cpu, start)) < tolerance
    before = on_gpu.parameters()
    assert on_gpu.step(feeds | {"x": feeds["x"] * 1e38}).found_inf
    assert same_bits(on_gpu.parameters(), before)
