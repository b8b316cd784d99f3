"""Small sample models with seeded weights. `python -m models.samples` writes them to this folder.

    add_weight  x -> y                      an input plus a weight
    conv        image -> probabilities      Conv, Cast to float, Relu, Flatten, MatMul, Add, Softmax
    embedding   ids -> y                    Gather, a scale, MatMul, Add, Dropout
    mlp         x -> logits                 two layers, with Dropout between them
    loop        x -> y                      a Loop around a linear layer
    digits      x, labels -> loss, logits   a training graph, which also gives P_grad for each P

`feeds(name)` is a batch for a model; `labelled_feeds(name)` adds the `labels` of `LOSSES[name]`.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]

FOLDER = Path(__file__).parent
HEADER = '<ir_version: 10, opset_import: ["": 21]>'
VOCABULARY = 128
CLASSES = 10


def _build(text: str, seed: int, weights: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    """The model in ``text``, with random weights that keep activations near 1."""
    model = onnx.parser.parse_model(HEADER + text)
    random = np.random.default_rng(seed)
    for name, shape in weights.items():
        fan_in = {1: 100, 2: shape[0]}.get(len(shape), np.prod(shape[1:]))
        array = random.standard_normal(shape) / np.sqrt(fan_in)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("float32"), name))
    return model


def add_weight(seed: int = 0) -> onnx.ModelProto:
    text = """add_weight (float[batch, 16] x) => (float[batch, 16] y) {
        [add] y = Add(x, weight)
    }"""
    return _build(text, seed, {"weight": (16,)})


def conv(seed: int = 0) -> onnx.ModelProto:
    text = """conv (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) {
        [conv] features = Conv<kernel_shape = [3, 3]>(image, "conv.weight", "conv.bias")
        [cast] wide = Cast<to = 1>(features)
        [relu] active = Relu(wide)
        [flatten] flat = Flatten(active)
        ["fc/matmul"] product = MatMul(flat, "fc.weight")
        ["fc/add"] logits = Add(product, "fc.bias")
        [softmax] probabilities = Softmax<axis = -1>(logits)
    }"""
    shapes = {"conv.weight": (6, 1, 3, 3), "conv.bias": (6,)}
    return _build(text, seed, shapes | {"fc.weight": (216, CLASSES), "fc.bias": (CLASSES,)})


def embedding(seed: int = 0) -> onnx.ModelProto:
    text = """embedding (int64[batch, sequence] ids) => (float[batch, sequence, 10] y)
        <float scale = {4.0}, float ratio = {0.2}, bool training = {1}> {
        [embed] rows = Gather("embed.weight", ids)
        [scale] scaled = Mul(rows, scale)
        ["fc/matmul"] product = MatMul(scaled, "fc.weight")
        ["fc/add"] hidden = Add(product, "fc.bias")
        [dropout] y = Dropout(hidden, ratio, training)
    }"""
    shapes = {"embed.weight": (VOCABULARY, 16), "fc.weight": (16, 10), "fc.bias": (10,)}
    return _build(text, seed, shapes)


def mlp(seed: int = 0) -> onnx.ModelProto:
    text = """mlp (float[batch, 16] x) => (float[batch, 10] logits)
        <float ratio = {0.2}, bool training = {1}> {
        ["fc1/matmul"] product1 = MatMul(x, "fc1.weight")
        ["fc1/add"] hidden = Add(product1, "fc1.bias")
        [relu] active = Relu(hidden)
        [dropout] kept = Dropout(active, ratio, training)
        ["fc2/matmul"] product2 = MatMul(kept, "fc2.weight")
        ["fc2/add"] logits = Add(product2, "fc2.bias")
    }"""
    return _build(text, seed, _two_layers(16, 32))


def loop(seed: int = 0) -> onnx.ModelProto:
    text = """loop (float[batch, 16] x) => (float[batch, 16] y) <int64 trips = {3}, bool go = {1}> {
        [loop] y = Loop(trips, go, x) <body = layer (int64 trip, bool again, float[batch, 16] state)
            => (bool again_out, float[batch, 16] state_out) {
            [again] again_out = Identity(again)
            ["fc/matmul"] product = MatMul(state, "fc.weight")
            ["fc/add"] state_out = Add(product, "fc.bias")
        }>
    }"""
    return _build(text, seed, {"fc.weight": (16, 16), "fc.bias": (16,)})


def digits(seed: int = 0) -> onnx.ModelProto:
    """An MLP for 8x8 digits, with mean cross-entropy and its backward pass written out."""
    text = """digits (float[batch, 64] x, int64[batch] labels) => (
            float loss, float[batch, 10] logits,
            float[64, 64] "fc1.weight_grad", float[64] "fc1.bias_grad",
            float[64, 10] "fc2.weight_grad", float[10] "fc2.bias_grad"
        ) <
            int64[1] rows = {0}, int64[1] columns = {1}, float zero = {0.0},
            int64[10] classes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}
        > {
        [fc1] hidden = Gemm(x, "fc1.weight", "fc1.bias")
        [relu] active = Relu(hidden)
        [fc2] logits = Gemm(active, "fc2.weight", "fc2.bias")

        ["loss/log_softmax"] log_p = LogSoftmax<axis = 1>(logits)
        ["loss/column"] label_column = Unsqueeze(labels, columns)
        ["loss/pick"] picked = GatherElements<axis = 1>(log_p, label_column)
        ["loss/mean"] mean = ReduceMean<keepdims = 0>(picked)
        ["loss/negate"] loss = Neg(mean)

        ["backward/exp"] p = Exp(log_p)
        ["backward/match"] is_label = Equal(label_column, classes)
        ["backward/one_hot"] one_hot = Cast<to = 1>(is_label)
        ["backward/miss"] miss = Sub(p, one_hot)
        ["backward/size"] size = Size(labels)
        ["backward/count"] count = Cast<to = 1>(size)
        ["backward/mean"] d_logits = Div(miss, count)
        ["backward/fc2/weight"] "fc2.weight_grad" = Gemm<transA = 1>(active, d_logits)
        ["backward/fc2/bias"] "fc2.bias_grad" = ReduceSum<keepdims = 0>(d_logits, rows)
        ["backward/fc2/input"] d_active = Gemm<transB = 1>(d_logits, "fc2.weight")
        ["backward/relu/mask"] is_active = Greater(active, zero)
        ["backward/relu"] d_hidden = Where(is_active, d_active, zero)
        ["backward/fc1/weight"] "fc1.weight_grad" = Gemm<transA = 1>(x, d_hidden)
        ["backward/fc1/bias"] "fc1.bias_grad" = ReduceSum<keepdims = 0>(d_hidden, rows)
    }"""
    return _build(text, seed, _two_layers(64, 64))


def _two_layers(features: int, hidden: int) -> dict[str, tuple[int, ...]]:
    first = {"fc1.weight": (features, hidden), "fc1.bias": (hidden,)}
    return first | {"fc2.weight": (hidden, CLASSES), "fc2.bias": (CLASSES,)}


Builder = Callable[..., onnx.ModelProto]
FORWARD: dict[str, Builder] = {f.__name__: f for f in (add_weight, conv, embedding, mlp, loop)}
BUILDERS: dict[str, Builder] = {**FORWARD, "digits": digits}
LOSSES = {
    "add_weight": "mse:y",
    "conv": "cross_entropy:logits",
    "embedding": "mse:y",
    "mlp": "cross_entropy:logits",
    "loop": "mse:y",
    "digits": "loss",
}


def labelled_feeds(name: str, batch: int = 8, seed: int = 0) -> Feeds:
    """A batch for the training step that ``LOSSES[name]`` gives."""
    random = np.random.default_rng([seed, 1])  # apart from the weights' stream

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal((batch, *shape)).astype(np.float32)

    classes = random.integers(0, CLASSES, batch)
    match name:
        case "add_weight" | "loop":
            return {"x": normal(16), "labels": normal(16)}
        case "conv":
            return {"image": normal(1, 8, 8), "labels": classes}
        case "embedding":
            return {"ids": random.integers(0, VOCABULARY, (batch, 6)), "labels": normal(6, 10)}
        case "mlp":
            return {"x": normal(16), "labels": classes}
        case "digits":
            return {"x": normal(64), "labels": classes}
    raise KeyError(name)


def feeds(name: str, batch: int = 8, seed: int = 0) -> Feeds:
    """A batch for the model itself."""
    arrays = labelled_feeds(name, batch, seed)
    return {key: arrays[key] for key in arrays if key != "labels" or name not in FORWARD}


def main() -> None:
    for name, build in BUILDERS.items():
        onnx.save(build(), FOLDER / f"{name}.onnx")
        np.savez(FOLDER / f"{name}.npz", **labelled_feeds(name, batch=32))
        print(FOLDER / f"{name}.onnx")


if __name__ == "__main__":
    main()
