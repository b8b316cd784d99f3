"""Data as people save it."""

import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

from ampc.data.arrays import read_arrays
from ampc.data.feeds import conform, data_files, read_batches
from ampc.support.errors import AmpcError

T = ir.DataType
X = ir.val("x", T.FLOAT, ["batch", 3])
IDS = ir.val("input_ids", T.INT64, ["batch"])
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
SAVERS = {
    "x.npy": np.save,
    "a.npz": lambda path, array: np.savez(path, first=np.ones(3, np.int8), x=array),
    "z.npz": lambda path, array: np.savez_compressed(path, x=array),
    "a.safetensors": lambda path, array: save_file({"x": array}, path),
}


def saved(folder, name, array):
    SAVERS[name](folder / name, array)
    return folder / name


def firsts(data, inputs=(X,)):
    return [batch["x"].flat[0] for batch in read_batches(data, inputs)]


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("dtype", [np.float64, np.int16, ml_dtypes.bfloat16])
def test_each_format_and_type_is_read(tmp_path, name, dtype):
    path = saved(tmp_path, name, ROWS.astype(dtype)).rename(tmp_path / name.upper())
    for data in (path, str(path), [path], tmp_path):
        (batch,) = read_batches(data, [X])
        np.testing.assert_array_equal(batch["x"], ROWS, strict=True)


@pytest.mark.parametrize("name", ["x.npy", "a.npz", "a.safetensors"])
def test_large_files_are_mapped_not_read(tmp_path, name):
    array = np.arange(3 * 2**19, dtype=np.float32).reshape(-1, 3)
    path = saved(tmp_path, name, array)
    tracemalloc.start()
    tail = read_arrays(path, "data")["x"][-2:].copy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    np.testing.assert_array_equal(tail, array[-2:])


@pytest.mark.parametrize("name", ["x.npy", "a.npz", "z.npz"])
@pytest.mark.parametrize("rows", [2, 2**17])
def test_big_endian_fortran_arrays_become_native(tmp_path, name, rows):
    array = np.arange(3 * rows, dtype=np.float32).reshape(-1, 3)
    (batch,) = read_batches(saved(tmp_path, name, np.asfortranarray(array, ">f4")), [X])
    np.testing.assert_array_equal(batch["x"], array, strict=True)
    assert batch["x"].flags.c_contiguous


@pytest.mark.parametrize("name", SAVERS)
def test_a_cut_or_corrupted_file_never_raises_anything_else(tmp_path, name):
    path = saved(tmp_path, name, ROWS)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(AmpcError, match=name):
            firsts(path)
    refused = 0
    for index in range(0, len(whole), 3):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x29]) + whole[index + 1 :])
        try:
            firsts(path)
        except AmpcError:
            refused += 1
    assert refused


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    (tmp_path / "plain.npz").write_bytes(pickle.dumps({"x": ROWS}))
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("torch/data.pkl", b"\x80")
    for path in tmp_path.iterdir():
        with pytest.raises(AmpcError, match="is pickled"):
            firsts(path)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (T.FLOAT, [0.1, -np.inf, 3], [np.float32(0.1), -np.inf, 3]),
        (T.INT32, np.array([-(2**31), 2**31 - 1]), [-(2**31), 2**31 - 1]),
        (T.INT64, np.array([True, False]), [1, 0]),
        (T.INT64, np.array([2.0, 255], np.float16), [2, 255]),
        (T.UINT64, np.array([2**63 - 1]), [2**63 - 1]),
        (T.BOOL, np.array([0, 1], np.uint8), [False, True]),
        (T.BFLOAT16, np.array([0, 2.5]), [0, 2.5]),
        (T.STRING, np.array([b"a", b"bc"]), ["a", "bc"]),
    ],
)
def test_values_that_fit_are_converted(dtype, given, expected):
    array = conform({"v": given}, [ir.val("v", dtype, ["n"])])["v"]
    assert (array.dtype, array.tolist()) == (dtype.numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "given", "named"),
    [
        (T.FLOAT, [1, 1e39], r"1e\+39"),
        (T.FLOAT16, [70000], "70000"),
        (T.INT32, [2**31], "2147483648"),
        (T.INT64, np.array([2**63], np.uint64), "9223372036854775808"),
        (T.INT64, [2.0**63], r"9.22\d+e\+18"),
        (T.UINT64, [-1], "-1"),
        (T.INT64, [1.5], "1.5"),
        (T.INT64, [np.nan], "nan"),
        (T.BOOL, [0, 2], "2,"),
        (T.FLOAT, ["1"], "text"),
        (T.FLOAT, [1j], "complex128"),
        (T.FLOAT, [None], "Python objects"),
        (T.STRING, [1], "int64"),
    ],
)
def test_a_value_that_does_not_fit_is_named(dtype, given, named):
    with pytest.raises(AmpcError, match=f"'v' in the data holds {named}"):
        conform({"v": given}, [ir.val("v", dtype, ["n"])])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": ROWS, "inputids": [1]}, r"'input_ids' \(int64 \[batch\]\); .* as 'inputids'\?"),
        ({"arr_0": ROWS, "arr_1": [1]}, "arrays have no names"),
        ({"x": ROWS[0], "input_ids": [1]}, r"expects float32 \[batch, 3\]: its rank is 1, not 2"),
        ({"x": ROWS.T, "input_ids": [1]}, "axis 1 has size 2, not 3"),
        ({"x": [[1], [1, 2]], "input_ids": [1]}, "is not an array"),
        ([(ROWS, [1])], "batch 1 of the data must map input names to arrays"),
        (ROWS, "not ndarray"),
        ([], "no batches"),
        ("nowhere.npz", "does not exist"),
        (__file__, "does not hold arrays"),
    ],
)
def test_wrong_data_is_explained(data, message):
    with pytest.raises(AmpcError, match=message):
        firsts(data, [X, IDS])


def test_extras_are_noted_once_and_defaults_are_optional():
    scale = ir.val("scale", T.FLOAT, [], const_value=ir.tensor(np.float32(1)))
    notes = []
    data = [{"x": ROWS, "labels": [0]}, {"x": ROWS, "labels": [1], "scale": 2}]
    first, second = read_batches(data, [X, scale], notes.append)
    assert (list(first), second["scale"].shape, second["scale"]) == (["x"], (), 2)
    assert notes == ["ignoring 'labels' in the data: the model has no such input"]


def test_sequences_are_lists_of_arrays():
    sequence = ir.Value(name="s", type=ir.SequenceType(ir.TensorType(T.FLOAT)))
    fed = conform({"s": [[1.0], [2.0, 3.0]]}, [sequence])["s"]
    assert [(item.dtype, item.size) for item in fed] == [(np.float32, 1), (np.float32, 2)]


def test_a_generator_is_streamed_and_may_reuse_its_buffer():
    def generate(buffer):
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    data = generate(ROWS.copy())
    assert data_files(data) == []
    assert [batch["x"][0, 0] for batch in list(read_batches(data, [X]))] == [0, 1, 2]


def test_folders_are_read_in_natural_order_without_litter(tmp_path):
    np.save(tmp_path / "batch10.npy", ROWS + 10)
    np.savez(tmp_path / "batch2.npz", ROWS + 2)
    for litter in (".DS_Store", "._batch2.npz", "Thumbs.db", "README.txt"):
        (tmp_path / litter).write_bytes(b"\0\5\x16\7")
    assert firsts(tmp_path) == [2, 10]
    assert [path.name for path in data_files([tmp_path])] == ["batch2.npz", "batch10.npy"]


def test_a_folder_with_a_file_for_each_input_is_one_batch(tmp_path):
    with pytest.raises(AmpcError, match=r"holds no \.npz"):
        firsts(tmp_path)
    for number in (1, 2):
        (tmp_path / f"b{number}").mkdir()
        np.save(tmp_path / f"b{number}" / "x.npy", ROWS + number)
        np.save(tmp_path / f"b{number}" / "input_ids.npy", [1, 2])
    assert firsts(tmp_path / "b2") == firsts(tmp_path / "b2", [X, IDS]) == [2]
    assert firsts(tmp_path, [X, IDS]) == [1, 2]
    with pytest.raises(AmpcError, match="holds one array, but the model needs 'x', 'input_ids'"):
        firsts(tmp_path / "b1" / "x.npy", [X, IDS])


def test_onnx_test_sets_feed_by_name_or_by_position(tmp_path):
    ids = np.array([1, 2])
    sets = {10: [("input_ids", ids), ("x", ROWS + 10)], 9: [("", ROWS + 9), ("", ids)]}
    for number, tensors in sets.items():
        folder = tmp_path / f"test_data_set_{number}"
        folder.mkdir()
        (folder / "output_0.pb").write_bytes(b"unread")
        for index, (name, array) in enumerate(tensors):
            tensor = onnx.numpy_helper.from_array(array, name)
            (folder / f"input_{index}.pb").write_bytes(tensor.SerializeToString())
    assert firsts(tmp_path, [X, IDS]) == [9, 10]
    assert firsts(folder, [X, IDS]) == [9]
    assert len(data_files(tmp_path)) == 4
    (folder / "input_0.pb").write_bytes((folder / "input_0.pb").read_bytes()[:-5])
    with pytest.raises(AmpcError, match=r"input_0\.pb is not a whole ONNX tensor"):
        firsts(tmp_path, [X, IDS])
