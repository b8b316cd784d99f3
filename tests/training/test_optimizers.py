import itertools

import numpy as np
import onnxruntime
import pytest

import ampc
from ampc import optim
from ampc.training.optim.optimizer_table import from_table, to_table
from models import samples
from tests.helpers import parse, relative_error
from tests.training.compiling import (
    Reference,
    Run,
    as_feeds,
    compile_step,
    golden_cases,
    with_fed_gradients,
    with_weights,
)

CASES = golden_cases("optimizers")
CLIPS = {
    "global_norm": optim.ClipGradByGlobalNorm,
    "norm": optim.ClipGradByNorm,
    "value": optim.ClipGradByValue,
}
EVERY_KIND = [
    optim.SGD(0.1, weight_decay=optim.L1Decay(0.1), grad_clip=optim.ClipGradByValue(1.0)),
    optim.Momentum(0.1, use_nesterov=True, weight_decay=0.1, grad_clip=optim.ClipGradByNorm(1.0)),
    optim.Adam(0.1, weight_decay=0.1),
    optim.AdamW(0.1, grad_clip=optim.ClipGradByGlobalNorm(1.0)),
]


def recorded_optimizer(case, packed):
    def settings(table):
        decay = table.get("weight_decay")
        if not isinstance(decay, dict):
            return table
        kind = optim.L1Decay if decay["type"] == "l1" else optim.L2Decay
        return table | {"weight_decay": kind(decay["coeff"])}

    groups = [settings(group) for group in case.get("groups", [])]
    for name, decay in case.get("param_regularizer", {}).items():
        groups.append(settings({"params": [name], "weight_decay": decay}))
    clip = dict(case.get("clip", {}))
    return getattr(optim, case["optimizer"])(
        **({} if case.get("use_defaults") else settings(case["hyper"])),
        parameters=groups or None,
        grad_clip=CLIPS[clip.pop("type")](**clip) if clip else None,
        use_multi_tensor=packed,
    )


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_recorded_trace(name, packed):
    case = CASES[name]
    optimizer = recorded_optimizer(case, packed)
    run = Run(compile_step(with_fed_gradients(case["init"]), optimizer, level="O0"))
    for gradients, expected in zip(
        case["grads"], case.get("params_formula", case["params"]), strict=True
    ):
        run.step(as_feeds(gradients))
        for parameter, array in run.parameters().items():
            np.testing.assert_allclose(array, expected[parameter], rtol=0, atol=1e-5)


@pytest.mark.parametrize("scaling", [{}, {"use_dynamic_loss_scaling": False}, {"level": "O0"}])
@pytest.mark.parametrize("optimizer", EVERY_KIND, ids=lambda optimizer: optimizer.kind)
def test_an_overflow_changes_no_bit(optimizer, scaling):
    run = Run(compile_step(with_fed_gradients({"w": [1, -0.0, 0, -2]}), optimizer, **scaling))
    for name, array in run.state.items():
        if name.endswith(("velocity", "moment1")):
            run.state[name] = np.array([-0.0, -1, 0, 1], array.dtype)
    for poison in (np.inf, -np.inf, np.nan):
        before = run.all_but_the_scaler()
        assert run.step(as_feeds({"w": [1, 2, -3, poison]}))
        assert run.all_but_the_scaler() == before
        assert not run.step(as_feeds({"w": [1, 2, -3, 4]}))
        assert run.all_but_the_scaler() != before
    assert run.state[run.manifest.counters["step"]] == 3


@pytest.mark.parametrize("optimizer", EVERY_KIND, ids=lambda optimizer: optimizer.kind)
def test_an_overflow_changes_no_bit_in_a_session_that_optimizes(optimizer):
    step = compile_step(with_fed_gradients({"w": [1, -0.0, 0, -2]}), optimizer)
    session = onnxruntime.InferenceSession(step.to_proto().SerializeToString())
    (place,) = step.manifest.parameters.values()
    state = {name: tensor.numpy() for name, tensor in step.state.items()}
    for slot, span in place.slots.items():
        state[span.tensor] = np.float32([0, 1, 0, 1] if slot == "moment2" else [-0.0, -1, 0, 1])
    held = [span.tensor for _, span in step.manifest.held()]
    after = session.run(
        [step.manifest.state[name] for name in held], state | as_feeds({"w": [1, 2, -3, np.nan]})
    )
    assert [array.tobytes() for array in after] == [state[name].tobytes() for name in held]


@pytest.mark.parametrize(
    ("clip", "is_dynamic"), [(None, False), (None, True), (optim.ClipGradByGlobalNorm(2.0), True)]
)
@pytest.mark.parametrize("sizes", [[3], [2**13 * 3, 5], [20_011]], ids=["short", "rows", "prime"])
def test_the_norm_is_of_the_unscaled_gradients_and_sees_every_element(sizes, clip, is_dynamic):
    random = np.random.default_rng(0)
    gradients = {f"p{size}": random.standard_normal(size) for size in sizes}
    optimizer = optim.SGD(1.0, grad_clip=clip, use_multi_tensor=False)
    scaling = {"init_loss_scaling": 4, "use_dynamic_loss_scaling": is_dynamic}
    run = Run(compile_step(with_fed_gradients(gradients), optimizer, **scaling))
    assert not run.step(as_feeds(gradients))
    expected = np.linalg.norm(np.concatenate(list(gradients.values())))
    assert run.outputs[run.manifest.grad_norm] == pytest.approx(expected, rel=1e-6)
    huge = as_feeds({name: array * 1e37 for name, array in gradients.items()})
    assert run.step(huge) == (is_dynamic and not clip and sizes[0] > 2**13)
    for position in (0, -1):
        spoilt = as_feeds(gradients)
        spoilt[f"p{sizes[0]}_grad"][position] = np.inf
        assert run.step(spoilt)


def test_the_update_gates_a_bucket_once():
    step = compile_step(with_fed_gradients({"w": [0] * 7}), optim.AdamW())
    results = [(node.op_type, node.outputs[0]) for node in step.model.graph]
    assert [op for op, value in results if value.shape == (7,)].count("Where") == 1


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_an_overflow_leaves_running_statistics_and_low_copies(level):
    reference = Reference("ort_training", "conv")
    step = compile_step(
        reference.folder / "forward.onnx",
        optim.AdamW(),
        loss="cross_entropy:logits",
        level=level,
        use_dynamic_loss_scaling=False,
        init_loss_scaling=8,
    )
    assert set(step.manifest.statistics) == {"bn.running_mean", "bn.running_var"}
    run = Run(step)
    assert not run.step(reference.feeds)
    before = run.all_but_the_scaler()
    assert run.step(reference.feeds | {"input": reference.feeds["input"] * np.inf})
    assert run.all_but_the_scaler() == before
    assert run.scale == 8


@pytest.mark.parametrize("clip", [optim.ClipGradByGlobalNorm(2.0), optim.ClipGradByNorm(2.0)])
def test_huge_finite_gradients_survive_clipping(clip):
    optimizer = optim.SGD(1.0, grad_clip=clip)
    run = Run(compile_step(with_fed_gradients({"w": [0] * 4}), optimizer, level="O0"))
    assert not run.step(as_feeds({"w": [3e38, -3e38, 3e38, 3e38]}))
    np.testing.assert_allclose(run.parameters()["w"], [-1, 1, -1, -1], rtol=1e-5)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_any_packing_gives_the_same_weights(level):
    reference = Reference("torch_joint", "transformer")
    results = []
    for packing in ({}, {"bucket_size": 700}, {"use_multi_tensor": False}):
        optimizer = optim.Momentum(0.1, grad_clip=optim.ClipGradByGlobalNorm(0.5), **packing)
        model = reference.folder / "joint.onnx"
        run = Run(compile_step(model, optimizer, weights=reference.weights, level=level))
        run.step(reference.feeds)
        results.append((len(run.manifest.exchange.gradients), run.parameters()))
    counts, parameters = zip(*results, strict=True)
    assert 1 == counts[0] < counts[1] < counts[2] == len(reference.gradients)
    assert relative_error(parameters[0], reference.weights) > 1e-3
    assert all(relative_error(other, parameters[0]) < 1e-7 for other in parameters[1:])


def test_buckets_stay_within_their_cap():
    sizes = [5, 40, 100, 7, 30, 20, 25, 3]
    model = with_fed_gradients({f"p{size}": [0] * size for size in sizes})
    step = compile_step(model, optim.SGD(bucket_size=64), level="O0")
    parameters = sorted(step.manifest.parameters.values(), key=lambda p: p.state)
    for state, members in itertools.groupby(parameters, key=lambda p: p.state):
        assert step.state[state].size <= 64 or len(list(members)) == 1


def tiny_updates(**options):
    """Each step subtracts 1e-5 from weights of 1, below which fp16's step is 5e-4."""
    model = with_weights(
        parse("""g (float[1, 4] x) => (float loss) {
            y = MatMul(x, w)
            loss = ReduceSum<keepdims = 0>(y)
        }"""),
        w=np.ones((4, 2)),
    )
    step = compile_step(model, optim.SGD(1e-5), level="O2", init_loss_scaling=128, **options)
    run = Run(step)
    for _ in range(100):
        assert not run.step({"x": np.ones((1, 4), np.float32)})
    return step, run


def test_tiny_updates_add_up_in_master_weights():
    step, run = tiny_updates()
    np.testing.assert_allclose(run.parameters()["w"], 0.999, rtol=1e-5)
    low = step.manifest.parameters["w"].low.tensor
    assert step.state[low].numpy().dtype == np.float16
    assert (run.state[low] == np.float16(0.999)).all()


def test_tiny_updates_are_lost_without_master_weights():
    with pytest.warns(ampc.AmpcWarning, match="without master weights"):
        step, run = tiny_updates(master_weight=False)
    assert step.state[step.manifest.parameters["w"].state].numpy().dtype == np.float16
    assert (run.parameters()["w"] == 1).all()


def test_o2_with_master_grad_tracks_o1():
    reference = Reference("torch_joint", "mlp")
    curves = []
    for options in ({"level": "O1"}, {"level": "O2", "master_grad": True}):
        model = reference.folder / "joint.onnx"
        run = Run(compile_step(model, optim.AdamW(0.01), weights=reference.weights, **options))
        curves.append([run.loss for _ in range(25) if not run.step(reference.feeds)])
    assert len(curves[0]) == 25
    assert curves[0][-1] < curves[0][0] / 4
    np.testing.assert_allclose(curves[1], curves[0], rtol=1e-2)


@pytest.mark.parametrize("master_grad", [True, False])
def test_master_grad_sums_a_shared_weight_in_fp32(master_grad):
    model = parse("""g (float[1, 2] a, float[1, 2] b) => (float loss) {
        p = MatMul(a, w)
        q = MatMul(b, w)
        y = Add(p, q)
        loss = ReduceSum<keepdims = 0>(y)
    }""")
    options = {"level": "O2", "init_loss_scaling": 1, "placement": "follow"}
    run = Run(compile_step(with_weights(model, w=(2, 2)), master_grad=master_grad, **options))
    run.step({"a": np.full((1, 2), 2048, np.float32), "b": np.ones((1, 2), np.float32)})
    assert (run.gradients()["w"] == (2049 if master_grad else 2048)).all()


def test_the_learning_rate_is_state():
    run = Run(compile_step(with_fed_gradients({"w": [0]}), optim.SGD(0.5), level="O0"))
    run.step(as_feeds({"w": [1]}))
    run.state[run.manifest.learning_rate] = np.array(2, np.float32)
    run.step(as_feeds({"w": [1]}))
    run.step(as_feeds({"w": [1]}))
    assert run.parameters()["w"] == -4.5


def test_a_group_can_turn_clipping_off():
    groups = [{"params": "b", "grad_clip": None}]
    optimizer = optim.SGD(1.0, grad_clip=optim.ClipGradByValue(1), parameters=groups)
    run = Run(compile_step(with_fed_gradients({"a": [0], "b": [0]}), optimizer, level="O0"))
    run.step(as_feeds({"a": [5], "b": [5]}))
    assert run.parameters() == {"a": -1, "b": -5}


@pytest.mark.parametrize("optimizer", [*EVERY_KIND, optim.Adam(optim.Cosine(0.1, 100))])
def test_an_optimizer_survives_being_a_table(optimizer):
    assert from_table(to_table(optimizer)) == optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "learning_rate must be"),
        (lambda: optim.SGD(float("nan")), "learning_rate must be"),
        (lambda: optim.Momentum(momentum=1), "momentum must be from 0 to below 1"),
        (lambda: optim.Momentum(use_nesterov="no"), "true or false"),
        (lambda: optim.Adam(beta2=1 - 1e-12), "beta2 must be"),
        (lambda: optim.Adam(epsilon=0), "epsilon must be"),
        (lambda: optim.AdamW(weight_decay=optim.L1Decay(0.1)), "decoupled"),
        (lambda: optim.L2Decay(-1), "weight_decay must be"),
        (lambda: optim.SGD(grad_clip=1.0), "grad_clip must be"),
        (lambda: optim.ClipGradByNorm(0), "clip_norm must be"),
        (lambda: optim.ClipGradByValue(min=1, max=-1), "must be below its max"),
        (lambda: optim.SGD(parameters=[{"learning_rate": 2}]), "needs 'params'"),
        (lambda: optim.Momentum(parameters=[{"params": "w", "momentun": 0}]), "mean 'momentum'"),
        (lambda: optim.Momentum(parameters=[{"params": "w", "momentum": 2}]), "momentum must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ampc.AmpcError, match=message):
        make()


@pytest.mark.parametrize(
    ("globs", "message"),
    [(["fc3.*"], "matches no trained parameter"), (["fc1.*", "*.bias"], "more than one group")],
)
def test_groups_must_fit_the_model(globs, message):
    optimizer = optim.SGD(parameters=[{"params": [glob]} for glob in globs])
    with pytest.raises(ampc.AmpcError, match=message):
        compile_step(samples.digits(), optimizer, level="O0")
