"""What a pass written on GraphSurgeon keeps, and what it is said to lose."""

from dataclasses import replace

import onnx
import pytest
from onnx import helper

import ampc
from ampc.passes.manager import Call
from models import samples
from tests.helpers import CASES, case_names, parse


@pytest.fixture(autouse=True)
def idle_pass(forget_extensions):
    ampc.graphsurgeon_pass("idle")(lambda graph: None)


def assert_unchanged(model):
    result = ampc.run_passes(model, "idle")
    assert result.model == ampc.run_passes(model, "normalize").model
    assert not result.report.warnings
    return result.model


@pytest.mark.parametrize("name", case_names())
def test_the_cases_come_back_unchanged(name):
    assert_unchanged(CASES / name / "model.onnx")


def awkward():
    model = parse("""g (float[n] x, optional(float[2]) maybe, seq(float[3]) many, float[1] unread)
        => (float[n] y, bool has, seq(float[3]) same) <float[1] unread = {2}> {
        [odd] hidden = custom.Odd(x)
        [relu] y = Relu(hidden)
        has = OptionalHasElement(maybe)
        same = Identity(many)
    }""")
    graph, odd = model.graph, model.graph.node[0]
    odd.attribute.extend(
        [
            helper.make_attribute("empty", [], attr_type=onnx.AttributeProto.INTS),
            helper.make_attribute("kind", helper.make_tensor_type_proto(1, [2])),
            helper.make_attribute("raw", b"\xff\xfe"),
            helper.make_attribute("size", 3, doc_string="of what"),
        ]
    )
    for item in (model, graph, odd, graph.input[0]):
        item.doc_string = "a note"
        item.metadata_props.add(key="owner", value="us")
    model.model_version, model.domain = 7, "example"
    graph.input[0].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    annotation = graph.quantization_annotation.add(tensor_name="hidden")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="unread")
    return model


def test_what_graphsurgeon_cannot_hold_is_restored():
    model = awkward()
    restored = assert_unchanged(model)
    assert restored.graph.input == model.graph.input
    assert restored.graph.node[0] == model.graph.node[0]
    assert restored.graph.quantization_annotation == model.graph.quantization_annotation


def test_what_cannot_be_restored_is_reported():
    @ampc.graphsurgeon_pass("rename")
    def rename(graph):
        graph.nodes[0].name = "other"

    with pytest.warns(ampc.AmpcWarning) as caught:
        ampc.run_passes(awkward(), "rename")
    assert [str(warning.message) for warning in caught] == [
        "pass 'rename' lost the attributes of 'odd', which it removed or renamed",
        "pass 'rename' lost the notes on 'odd', which it removed or renamed",
    ]


def test_the_pass_own_changes_are_not_undone():
    @ampc.graphsurgeon_pass("edit")
    def edit(graph):
        del graph.nodes[0].attrs["size"]
        graph.inputs[0].shape = [5]

    graph = ampc.run_passes(awkward(), "edit").model.graph
    assert {attribute.name for attribute in graph.node[0].attribute} == {"empty", "kind", "raw"}
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == 5


@pytest.mark.parametrize("name", ["conv", "loop"])
def test_it_can_stand_anywhere_in_a_compilation(name, tmp_path):
    amp = ampc.decorate(ampc.optim.Adam(learning_rate=0.01), level="O2")
    plain = amp.pipeline(samples.LOSSES[name])
    mixed = replace(plain, calls=[c for call in plain.calls for c in (call, Call("idle"))])
    curves = []
    for pipeline in (plain, mixed):
        result = ampc.run_passes(samples.BUILDERS[name](), pipeline)
        result.save(tmp_path / "step.onnx")
        trainer = ampc.Trainer(tmp_path / "step.onnx")
        losses = [trainer.step(samples.labelled_feeds(name)).loss for _ in range(6)]
        curves.append((result.report.ops, losses))
    assert curves[0] == curves[1]
