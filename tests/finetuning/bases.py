"""Tiny models in the forms in which models are published."""

import numpy as np
import onnx
from onnx import numpy_helper

import ampc
from tests.conversion.judging import run_fp32
from tests.helpers import parse


def with_arrays(model, arrays):
    for name, array in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, spread=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * spread).astype(np.float32)


def classifier(dtype=np.float32):
    """A residual block over tokens, and a head. The three layers are each spelled another way."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = parse(f"""g (float[n, t, 32] x) => (float[n, 5] logits) <int64[1] tokens = {{1}}> {{
        low = Cast<to={kind}>(x)
        wide = MatMul(low, "body.up.weight")
        bent = Tanh(wide)
        turned = Transpose("body.down.weight")
        back = MatMul(bent, turned)
        sum = Add(low, back)
        pooled = ReduceMean<keepdims=0>(sum, tokens)
        scores = Gemm<transB=1>(pooled, "head.weight", "head.bias")
        logits = Cast<to=1>(scores)
    }}""")
    shapes = {"body.up.weight": (32, 48), "body.down.weight": (32, 48), "head.weight": (5, 32)}
    shapes["head.bias"] = (5,)
    arrays = {n: normal(*s, seed=i, spread=0.2) for i, (n, s) in enumerate(shapes.items())}
    return with_arrays(model, {name: array.astype(dtype) for name, array in arrays.items()})


def batch(classes=5, rows=6):
    return {"x": normal(rows, 3, 32, seed=9), "labels": np.arange(rows) % classes}


def compiled(model, loss="cross_entropy:logits", level="O0", rate=0.02, dtype="float16", **options):
    amp = ampc.decorate(ampc.optim.AdamW(rate), level=level, dtype=dtype)
    return amp.minimize(model, loss, **{"probe": False} | options)


def trained(step, feeds, steps=5):
    """The Trainer, after steps that must have lowered the loss."""
    trainer = ampc.Trainer(step, "cpu")
    before = trainer.evaluate(feeds).loss
    while trainer.applied_steps < steps and trainer.steps < 20:
        trainer.step(feeds)
    assert trainer.evaluate(feeds).loss < before
    return trainer


def exported(trainer, folder, dtype=None):
    trainer.export(folder / "trained.onnx", dtype)
    model = onnx.load(folder / "trained.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def logits_of(model, feeds):
    return run_fp32(model, {value.name: feeds[value.name] for value in model.graph.input})["logits"]


def cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -np.take_along_axis(logs, labels[..., None], -1).mean()
