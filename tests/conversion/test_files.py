"""What survives a conversion, and what is refused."""

import os
import signal

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import ampc
from tests.conversion.judging import convert, judged_error, normal, run_fp32, with_weights
from tests.helpers import parse


def linear():
    text = "g (float[N, 64] x) => (float[N, 64] y) { [product] p = MatMul(x, w) y = Add(p, b) }"
    return with_weights(parse(text), w=(64, 64), b=(64,))


def save_external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=1024)
    return path


@pytest.fixture
def saved(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_every_form_of_a_model_gives_the_same_bytes_and_is_left_unchanged(saved, monkeypatch):
    proto, working = linear(), ir.load(saved)
    expected = convert(saved).model
    monkeypatch.setattr("ampc.graph.io.load._STREAM_ABOVE", 0)
    monkeypatch.setattr("ampc.graph.io.wire._WORTH_SKIPPING", 0)
    for source in (saved, str(saved), proto, working):
        convert(source).save(saved.with_name("out.onnx"))
        assert onnx.load(saved.with_name("out.onnx")) == expected
    assert proto == linear()
    assert ir.to_proto(working) == ir.to_proto(ir.load(saved))


def test_a_graphsurgeon_graph_converts():
    x, y = gs.Variable("x", np.float32, (2, 8)), gs.Variable("y", np.float32, (2, 8))
    graph = gs.Graph(
        [gs.Node("MatMul", inputs=[x, gs.Constant("w", normal(8, 8))], outputs=[y])],
        [x],
        [y],
        opset=17,
    )
    result = convert(graph)
    assert result.report.low_share == 1
    assert result.report.error < 1e-2
    assert len(graph.nodes) == 1


def test_metadata_doc_strings_and_names_survive():
    def notes(model):
        node = next(node for node in model.graph.node if node.name == "product")
        weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w")
        return [model, model.graph, node, weight, model.graph.input[0], model.graph.output[0]]

    model = linear()
    model.producer_name, model.model_version = "maker", 7
    for index, item in enumerate(notes(model)):
        item.doc_string = f"doc {index}"
        item.metadata_props.add(key="a", value=str(index))
    converted = convert(model).model
    assert (converted.producer_name, converted.model_version) == ("maker", 7)
    for index, item in enumerate(notes(converted)):
        assert item.doc_string == f"doc {index}"
        assert [p.value for p in item.metadata_props if p.key == "a"] == [str(index)]


def test_external_data_goes_in_and_out(tmp_path):
    path, out = save_external(linear(), tmp_path / "model.onnx"), tmp_path / "new folder" / "é.onnx"
    for source in (path, ir.load(path)):
        convert(source).save(out)
        assert out.with_name("é.onnx.data").stat().st_size == 64 * 64 * 2
        feeds = {"x": normal(2, 64)}
        assert judged_error(onnx.load(out), feeds, run_fp32(linear(), feeds)) < 1e-2


def test_a_model_too_large_for_one_file_gets_external_data(saved, monkeypatch):
    monkeypatch.setattr("ampc.graph.io.save._EMBEDDED_LIMIT", 1000)
    convert(saved).save(saved.with_name("out.onnx"))
    assert saved.with_name("out.onnx.data").exists()


def test_sparse_initializers_stay_sparse():
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.array([1.5, -2], np.float32), "w")
    indices = numpy_helper.from_array(np.array([1, 14]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 4]))
    converted, feeds = ampc.convert(model).model, {"x": normal(2, 4)}
    (sparse,) = converted.graph.sparse_initializer
    assert (sparse.values.data_type, len(converted.graph.initializer)) == (TensorProto.FLOAT16, 0)
    assert judged_error(converted, feeds, run_fp32(model, feeds)) < 1e-2


def test_a_classifier_that_returns_maps_converts():
    text = """g (float[2, 4] x) => (seq(map(int64, float)) y) {
        s = MatMul(x, w) y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(s) }"""
    model = with_weights(parse(text), w=(4, 2))
    result = convert(model)
    assert result.model.graph.output[0].type == model.graph.output[0].type
    assert 0 < result.report.error < 1e-2


def test_inputs_and_outputs_can_be_16_bit_by_name():
    result = convert(linear(), low_io=["x", "y"])
    ends = [*result.model.graph.input, *result.model.graph.output]
    assert [(v.name, v.type.tensor_type.elem_type) for v in ends] == [("x", 10), ("y", 10)]
    assert (result.report.casts, result.report.passed) == (0, True)


def test_a_local_function_may_name_an_older_opset():
    function = '<domain: "local", opset_import: ["": 17]> f (a) => (b) { b = MatMul(a, a) }'
    model = parse(f"g (float[4, 4] x) => (float[4, 4] y) {{ y = local.f(x) }} {function}")
    assert convert(model).report.low_share == 1


def refusal(cli, model, *flags):
    out = model.parent / "out.onnx"
    before = set(model.parent.iterdir())
    outcome = cli("convert", model, "-o", out, *flags)
    assert outcome.status == 2, outcome
    assert len(outcome.stderr.splitlines()) == 1
    assert set(model.parent.iterdir()) == before
    return outcome.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"name,value\n1,2\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (linear().SerializeToString()[:5000], "truncated"),
        (linear().SerializeToString()[:2], "not a whole ONNX model"),
    ],
    ids=["missing", "empty", "text", "pointer", "cut", "header"],
)
def test_files_that_are_no_model(content, message, cli, tmp_path):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    assert message in refusal(cli, tmp_path / "model.onnx")


def nested(depth):
    body = "r0 = Identity(x)"
    for level in range(depth):
        other = f"e () => (float[1] s{level}) {{ s{level} = Identity(x) }}"
        inner = f"t () => (float[1] r{level}) {{ {body} }}"
        body = f"r{level + 1} = If(c) <then_branch = {inner}, else_branch = {other}>"
    return f"g (float[1] x, bool c) => (float[1] r{depth}) {{ {body} }}"


def calling(count, recursive=False):
    """Functions that each call the one before twice."""
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    first = "local.f0(a)" if recursive else "Relu(a)"
    functions = [f"{head} f0 (a) => (b) {{ b = {first} }}"]
    functions += [
        f"{head} f{i + 1} (a) => (b) {{ t = local.f{i}(a) b = local.f{i}(t) }}"
        for i in range(count)
    ]
    return f"g (float[1] x) => (float[1] y) {{ y = local.f{count}(x) }} {' '.join(functions)}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[1] x) => (float[1] y) { a = Add(x, y) y = Relu(a) }", "has a cycle through the"),
        (
            "g (float[1] x) => (float[1] y) { y = Add(x, ghost) }",
            "reads 'ghost', which is not defined",
        ),
        ("g (float[1] x) => (float[1] y) { z = Relu(x) }", "nothing produces the output 'y'"),
        ("g (float[1] x, int64[1] i) => (float[1] y) { y = Add(x, i) }", "mixes tensor(float) and"),
        ("g (float[1] x) => (float[1] y) { y = MatMul(x) }", "has 1 inputs"),
        ("g (float[1] x) => (float[1] y) { y = Relu(x) y = Neg(x) }", "not a valid ONNX model"),
        (nested(26), "past the limit of 24"),
        (calling(21), "past the limit of 1,000,000"),
        (calling(1, recursive=True), "calls itself"),
    ],
    ids=["cycle", "ghost", "output", "types", "arity", "twice", "deep", "large", "recursive"],
)
def test_graphs_that_cannot_be_converted(text, message, cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(parse(text).SerializeToString())
    assert message in refusal(cli, tmp_path / "model.onnx")


def test_a_step_is_not_converted(cli, saved):
    ampc.decorate(ampc.optim.SGD()).minimize(linear(), "mse:y").save(saved)
    assert "compiled step" in refusal(cli, saved)


def test_training_info_is_refused(cli, saved):
    model = linear()
    model.training_info.add()
    onnx.save(model, saved)
    assert "training_info" in refusal(cli, saved)


@pytest.mark.parametrize("fault", ["missing", "too short", "parent", "absolute", "link"])
def test_bad_external_data(fault, cli, tmp_path):
    (tmp_path / "in").mkdir()
    path = save_external(linear(), tmp_path / "in" / "model.onnx")
    data, elsewhere = path.with_name("weights.bin"), tmp_path / "weights.bin"
    data.rename(elsewhere)
    if fault == "too short":
        data.write_bytes(elsewhere.read_bytes()[:100])
    elif fault == "link":
        data.symlink_to(elsewhere)
    elif fault != "missing":
        model = onnx.load(path, load_external_data=False)
        location = "../weights.bin" if fault == "parent" else str(elsewhere)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
    expected = fault if fault in ("missing", "too short") else "outside the model's folder"
    assert expected in refusal(cli, path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype", "float61"], "did you mean 'float16'"),
        (["--level", "O3"], "unknown level 'O3'"),
        (["--tolerance", "-1"], "tolerance must be a number above 0"),
        (["--headroom", "0.5"], "headroom must be a factor of at least 1"),
        (["--low-io", "z"], "matches no float input or output"),
        (["--data", "nowhere.npz"], "does not exist"),
    ],
)
def test_bad_settings(flags, message, cli, saved):
    assert message in refusal(cli, saved, *flags)


def test_no_input_is_written_over(cli, tmp_path):
    path = save_external(linear(), tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds.npz", x=normal(2, 64))
    os.link(path, tmp_path / "alias.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for target in before:
        outcome = cli("convert", path, "-o", target, "--data", tmp_path / "feeds.npz")
        assert (outcome.status, "refusing to write over" in outcome.stderr) == (2, True)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_conversion_leaves_the_old_output_and_nothing_else(
    stop, cli, saved, monkeypatch
):
    out = saved.with_name("out.onnx")
    out.write_bytes(b"old")
    monkeypatch.setattr("ampc.graph.io.save._raw", lambda _: signal.raise_signal(stop))
    assert cli("convert", saved, "-o", out, "--no-probe").status == 130
    assert sorted(saved.parent.iterdir()) == [saved, out]
    assert out.read_bytes() == b"old"
