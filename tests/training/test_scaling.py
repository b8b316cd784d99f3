import numpy as np
import onnx
import pytest

import ampc
from ampc import optim
from ampc.runtime.devices import emulating
from ampc.runtime.runner import Runner
from tests.helpers import parse, relative_error
from tests.training.compiling import (
    NETWORKS,
    Reference,
    Run,
    as_feeds,
    compile_step,
    golden_cases,
    gradients_of,
    with_fed_gradients,
)

TRACES = golden_cases("update_loss_scaling")
CHECKS = golden_cases("check_finite_and_unscale")
SETTINGS = (
    "init_loss_scaling", "incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio"
)  # fmt: skip


@pytest.mark.parametrize("name", TRACES)
def test_the_scaler_reproduces_the_recorded_trace(name):
    case = TRACES[name]
    run = Run(compile_step(with_fed_gradients({"w": [0]}), **{key: case[key] for key in SETTINGS}))
    counters = run.manifest.counters
    for t, overflows in enumerate(case["found_inf"]):
        run.state[counters["stop_update"]] = np.array(case["stop_update"][t])
        assert run.step(as_feeds({"w": [np.inf if overflows else 0]})) == overflows
        assert run.scale == np.float32(case["scale"][t])
        assert run.state[counters["good_steps"]] == case["good"][t]
        assert run.state.get(counters.get("bad_steps"), 0) == case["bad"][t]


@pytest.mark.parametrize("clip", [None, optim.ClipGradByGlobalNorm(1.0)])
@pytest.mark.parametrize("name", CHECKS)
def test_the_check_flags_what_was_recorded(name, clip):
    case = CHECKS[name]
    scaled = [np.array(gradient, np.float32).ravel() for gradient in case["grads"]]
    model = with_fed_gradients({f"p{i}": np.zeros(g.size) for i, g in enumerate(scaled)})
    optimizer = optim.SGD(grad_clip=clip, use_multi_tensor=False)
    step = compile_step(model, optimizer, init_loss_scaling=case["scale"])
    manifest = step.manifest
    unscaled = [p.gradient.tensor for p in manifest.parameters.values()]
    update = step.cut([manifest.found_inf, *unscaled], manifest.exchange.gradients)
    feeds = dict(zip(manifest.exchange.gradients, scaled, strict=True))
    outputs = Runner(update, emulating()).run(
        feeds | {manifest.loss_scale: np.array(case["scale"], np.float32)}
    )
    overflows = case["found_inf"] or name == "scale_below_one_overflows_on_unscale"
    assert outputs[manifest.found_inf] == overflows
    for tensor, expected in () if overflows else zip(unscaled, case["out"], strict=True):
        np.testing.assert_allclose(outputs[tensor], np.ravel(expected), rtol=2e-7, atol=2e-45)


def weighted_joint(reference, weight):
    """The weight is folded into the constant that starts the backward pass, as tracers do."""
    model = onnx.load(reference.folder / "joint.onnx")
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), "weight"))
    mean = next(node for node in graph.node if node.output == ["loss"])
    seed = next(n for n in graph.node if n is not mean and n.input[1:] == mean.input[1:])
    seed.input[0], mean.output[0] = "weight", "mean_loss"
    graph.node.append(onnx.helper.make_node("Mul", ["mean_loss", "weight"], ["loss"]))
    return model, {"weights": reference.weights}


def weighted_forward(reference, weight):
    model = onnx.load(reference.folder / "forward.onnx")
    ending = parse(f"""g (int64[batch] labels) => (float loss) {{
        weight = Constant<value_float = {weight:.9f}>()
        mean_loss = SoftmaxCrossEntropyLoss(logits, labels)
        loss = Mul(mean_loss, weight)
    }}""").graph
    for part in ("input", "output", "initializer", "node"):
        getattr(model.graph, part).extend(getattr(ending, part))
    return model, {}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("source", "weighted", "network"),
    [
        *(("torch_joint", weighted_joint, network) for network in NETWORKS),
        ("ort_training", weighted_forward, "mlp"),
    ],
)
def test_scaling_keeps_a_tiny_gradient(source, weighted, network, level):
    reference = Reference(source, network)
    model, options = weighted(reference, 1e-7)
    expected = {name: gradient * 1e-7 for name, gradient in reference.gradients.items()}

    def error(**scaling):
        step = compile_step(model, level=level, **options, **scaling)
        return relative_error(gradients_of(step, reference.feeds), expected)

    assert error(use_dynamic_loss_scaling=False, init_loss_scaling=1) > 0.5
    assert error(init_loss_scaling=2**30) < 1e-2


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_from_too_high_a_scale_it_backs_off_and_trains(level):
    reference = Reference("torch_joint", "mlp")
    step = compile_step(
        reference.folder / "joint.onnx",
        optim.AdamW(0.01),
        weights=reference.weights,
        level=level,
        init_loss_scaling=2**40,
    )
    run = Run(step)
    start, skips = run.all_but_the_scaler(), 0
    while run.step(reference.feeds):
        skips += 1
        assert run.all_but_the_scaler() == start
        assert run.scale == 2.0 ** (40 - skips)
        assert run.loss == pytest.approx(reference.loss, rel=1e-3)
    assert 15 < skips < 30
    for _ in range(30):
        run.step(reference.feeds)
    assert run.loss < reference.loss / 4


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"level": "O0"}])
def test_bf16_and_o0_carry_no_scale(options):
    step = compile_step(with_fed_gradients({"w": [0]}), **options)
    assert step.manifest.loss_scale is None
    assert list(step.manifest.counters) == ["step"]
    assert [node.op_type for node in step.model.graph].count("Div") == 0


def test_o0_scales_if_asked():
    run = Run(
        compile_step(with_fed_gradients({"w": [0]}), level="O0", use_dynamic_loss_scaling=True)
    )
    assert run.step(as_feeds({"w": [1e35]}))
    assert run.scale == 2**15


def test_dynamic_scaling_is_turned_off_for_bf16():
    with pytest.warns(ampc.AmpcWarning, match="turned off") as caught:
        model = with_fed_gradients({"w": [0]})
        step = compile_step(model, dtype="bfloat16", use_dynamic_loss_scaling=True)
    assert step.manifest.loss_scale is None
    assert len(caught) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"incr_ratio": 1},
        {"decr_ratio": 1},
        {"decr_ratio": 0},
        {"init_loss_scaling": 0},
        {"init_loss_scaling": 1e39},
        {"incr_every_n_steps": 0},
        {"incr_every_n_steps": 2**31},
        {"decr_every_n_nan_or_inf": 1.5},
        {"use_dynamic_loss_scaling": "yes"},
        {"master_grad": 1},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(ampc.AmpcError, match=f"{next(iter(setting))} must be"):
        ampc.decorate(optim.SGD(), **setting)
