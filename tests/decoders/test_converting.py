"""Converting a decoder: the type of its cache, its steps, and comparing what it generates."""

import numpy as np
import onnx
import pytest

import ampc
from models import decoders, samples
from tests.helpers import parse

pytestmark = pytest.mark.filterwarnings("ignore:the result is estimated to cost no less")

FP32, FP16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
MODEL, PROMPT = decoders.FOLDER / "decoder.onnx", decoders.FOLDER / "decoder.npz"


def small(style="separate"):
    return decoders.decoder(style, layers=1)


def names_in(model, dtype):
    ends = (*model.graph.input, *model.graph.output)
    return {value.name for value in ends if value.type.tensor_type.elem_type == dtype}


def cache_of(model):
    ends = (*model.graph.input, *model.graph.output)
    return {value.name for value in ends if value.name.startswith(("past", "present"))}


def edited(model, **edits):
    """Each edit is a function of a weight."""
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in edits):
        array = edits[tensor.name](onnx.numpy_helper.to_array(tensor)).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model


@pytest.mark.parametrize("style", decoders.STYLES)
def test_a_prompt_alone_gives_a_decoder_that_generates_the_same(style):
    model = decoders.decoder(style)
    result = ampc.convert(model, data=decoders.prompt(style), low_cache=True)
    assert names_in(result.model, FP16) == cache_of(model)
    check = result.report.check
    assert (check.passed, check.batches, check.coverage.steps) == (True, 1, 4)
    assert not check.coverage.unrun and not check.coverage.made_up_batches
    assert result.report.low_share == 1
    found = ampc.check(model, result.model, decoders.prompt(style, seed=1), generate=10)
    assert found.passed
    assert [len(prompt.actual) for prompt in found.generation.prompts] == [10, 10]


@pytest.mark.parametrize("style", ["stacked", "folded", "buffer", "merged"])
def test_without_data_the_cache_is_filled_by_the_model(style):
    report = ampc.convert(small(style), low_cache=True).report
    assert report.passed and report.check.synthetic and report.check.coverage.steps == 4
    assert not report.check.coverage.unrun and not report.check.coverage.magnitudes


def test_the_interface_keeps_its_types_unless_asked():
    result = ampc.convert(small(), probe=False)
    assert not names_in(result.model, FP16)
    assert any("--low-cache" in note for note in result.report.notes)


@pytest.mark.parametrize("glob", ["past_0_key", "present_*key"])
def test_naming_half_of_a_pair_lowers_both(glob):
    result = ampc.convert(small(), low_io=[glob], probe=False)
    assert names_in(result.model, FP16) == {"past_0_key", "present_0_key"}
    assert any("have one type" in note for note in result.report.notes)


def branch_as_model(merged, which):
    """One of the two files that a merged decoder is made of."""
    (graph,) = (a.g for a in merged.graph.node[0].attribute if a.name == which)
    model = small("merged")
    del model.graph.node[:], model.graph.output[:], model.graph.input[:]
    model.graph.node.extend(graph.node)
    for inner, outer in zip(graph.output, merged.graph.output, strict=True):
        if which == "else_branch" or "encoder" not in outer.name:
            model.graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer.name]))
            model.graph.output.append(outer)
    read = {name for node in graph.node for name in node.input}
    model.graph.input.extend(value for value in merged.graph.input if value.name in read)
    return model


@pytest.mark.parametrize(("which", "count"), [("else_branch", 4), ("then_branch", 6)])
def test_the_two_files_of_a_decoder_agree_on_the_cache(which, count):
    model = branch_as_model(small("merged"), which)
    result = ampc.convert(model, low_cache=True, probe=False)
    assert names_in(result.model, FP16) == cache_of(model)
    assert len(cache_of(model)) == count


def test_a_low_cache_survives_a_plan_and_a_second_conversion(tmp_path):
    result = ampc.convert(small(), low_cache=True, probe=False)
    result.save_plan(tmp_path / "plan.json")
    assert ampc.convert(small(), plan=tmp_path / "plan.json").model.graph == result.model.graph
    again = ampc.convert(result.model, low_cache=True, probe=False)
    assert again.model.graph.node == result.model.graph.node
    assert again.model.graph.initializer == result.model.graph.initializer
    with pytest.raises(ampc.AmpcError, match="a plan fixes"):
        ampc.convert(small(), plan=tmp_path / "plan.json", low_cache=True)


@pytest.mark.parametrize(("factor", "reason"), [(1e5, "near overflow"), (1e-7, "lose its digits")])
def test_a_pair_out_of_range_stays_fp32(factor, reason):
    model = edited(small(), value0=lambda w: w * factor, out0=lambda w: w / factor)
    with pytest.warns(ampc.AmpcWarning) as caught:
        result = ampc.convert(model, data=decoders.prompt(), low_cache=True)
    assert any(reason in str(w.message) and "'past_0_value'" in str(w.message) for w in caught)
    assert result.report.passed
    assert names_in(result.model, FP16) == {"past_0_key", "present_0_key"}
    wide = ampc.convert(model, "bfloat16", data=decoders.prompt(), low_cache=True)
    assert names_in(wide.model, BF16) == cache_of(model)


def test_a_model_without_a_cache_is_told_so():
    with pytest.raises(ampc.AmpcError, match="found no cache"):
        ampc.convert(samples.embedding(), low_cache=True, probe=False)
    with pytest.raises(ampc.AmpcError, match="needs a decoder with a cache"):
        ampc.check(samples.embedding(), samples.embedding(), generate=3)


@pytest.mark.filterwarnings("ignore:only .* is in 16 bits")
def test_an_overflow_that_only_a_filled_cache_causes_is_seen():
    model = parse(
        """g (float[n, s, 2] x, float[n, p, 2] past) => (float[n, 1, 2] y, float[n, t, 2] present)
        <float[2, 2] w = {100, 0, 0, 100}, int64[1] time = {1}> {
            new = MatMul(x, w)
            present = Concat<axis = 1>(past, new)
            turned = Transpose<perm = [0, 2, 1]>(present)
            [gram] gram = MatMul(turned, present)
            y = ReduceMax(gram, time)
        }"""
    )
    data = {"x": np.full((1, 1, 2), 1.2, np.float32)}  # 14,400 at first, and 72,000 at last
    report = ampc.convert(model, data=data).report
    (gram,) = (row for row in report.nodes if row.name == "gram")
    assert (gram.precision, gram.cause) == ("float32", "overflow")
    assert "7.2e+04" in gram.detail


def test_a_prompt_that_fills_the_context_is_converted_with_a_warning():
    data = {"input_ids": np.arange(decoders.POSITIONS)[None]}
    with pytest.warns(ampc.AmpcWarning, match="the cache could not be fed back"):
        result = ampc.convert(small(), data=data, low_cache=True)
    assert result.report.passed and result.report.check.coverage.steps == 0
    with pytest.raises(ampc.AmpcError, match="the reference cannot generate token 2"):
        ampc.check(small(), result.model, data, generate=2)


def test_steps_are_not_counted_as_batches_of_data():
    data = [decoders.prompt(seed=seed) for seed in range(9)]
    report = ampc.convert(small(), data=iter(data), validate=data[:2], low_cache=True).report
    assert (report.check.batches, report.check.coverage.steps) == (9, 32)
    assert (report.check.validation.batches, report.check.validation.coverage.steps) == (2, 8)
    assert not any("first" in note for note in report.notes)


def late_fault(change):
    """A candidate that is right for 12 positions, which is past what calibration's steps reach."""
    late = np.arange(decoders.POSITIONS)[:, None] >= 12
    return edited(small(), places=lambda table: np.where(late, change(table), table))


def test_generating_finds_a_fault_that_comes_late(tmp_path, cli):
    files = tmp_path / "reference.onnx", tmp_path / "candidate.onnx"
    onnx.save(small(), files[0])
    onnx.save(late_fault(lambda table: -9 * table), files[1])
    assert cli("check", *files, "--data", PROMPT, "--generate", 7).status == 0
    outcome = cli("check", *files, "--data", PROMPT, "--generate", 12)
    assert outcome.status == 1
    assert "DIFFER on 2 of 2 prompts" in outcome.stdout and "prompt 1, token 8" in outcome.stdout
    found = cli("check", *files, "--data", PROMPT, "--generate", 12, "--json").json
    assert (found["passed"], found["error"]) == (False, 0)
    prompt = found["generation"]["prompts"][0]
    assert prompt["parts_at"] == 7 and prompt["actual"][:7] == prompt["expected"][:7]
    assert prompt["margins"][7] > 0


def test_scores_that_are_not_finite_choose_no_token():
    broken = late_fault(lambda table: table * np.nan)
    found = ampc.check(small(), broken, decoders.prompt(), generate=12)
    assert not found.passed
    assert {prompt.problem for prompt in found.generation.prompts} == {"its scores are not finite"}


def test_each_model_generates_on_its_own_cache():
    """The candidate's present is wrong, but no single run's logits are."""
    broken = small()
    (node,) = (node for node in broken.graph.node if node.output[0] == "present_0_value")
    node.op_type = "Neg"
    found = ampc.check(small(), broken, decoders.prompt(), ignore_outputs=["present*"], generate=10)
    assert found.check.passed and not found.generation.passed and not found.passed


def test_a_failure_on_padded_prompts_says_that_padding_counts():
    broken = edited(small(), tokens=lambda table: np.concatenate([-table[:1], table[1:]]))
    ids = np.array([[0, 0, 7, 8]])
    for mask, is_padded in ((ids >= 0, False), (ids > 0, True)):
        found = ampc.check(small(), broken, {"input_ids": ids, "attention_mask": mask})
        assert not found.passed
        assert any("padded" in note for note in found.notes) == is_padded


def test_check_tells_of_a_pair_in_two_types():
    mixed = small()
    (node,) = (node for node in mixed.graph.node if node.output[0] == "present_0_key")
    node.CopyFrom(onnx.helper.make_node("Cast", node.input, node.output, to=FP16))
    mixed.graph.output[1].type.tensor_type.elem_type = FP16
    notes = ampc.check(small(), mixed, decoders.prompt()).notes
    assert any("'present_0_key' as float16 but takes 'past_0_key' as float32" in n for n in notes)


@pytest.mark.parametrize("count", [0, -1, 2.5, True, "3"])
def test_a_bad_count_of_tokens_is_refused(count):
    with pytest.raises(ampc.AmpcError, match="generate must be a whole number of at least 1"):
        ampc.check(MODEL, MODEL, generate=count)


@pytest.mark.slow
@pytest.mark.webgpu
def test_a_low_cache_generates_the_same_on_real_fp16_kernels():
    result = ampc.convert(MODEL, data=PROMPT, low_cache=True, target="webgpu", device="cpu")
    found = ampc.check(MODEL, result.model, decoders.prompt(seed=1), device="webgpu", generate=6)
    assert found.passed and found.check.device == "webgpu" and found.error > 1e-4
