"""Small steps and data sets for the tests of training."""

import numpy as np
import onnx

import ampc
from models import samples
from tests.helpers import parse


def plain_mlp(seed=0):
    """The sample MLP without its Dropout, so that runs can be compared."""
    model = samples.mlp(seed)
    (dropout,) = (node for node in model.graph.node if node.op_type == "Dropout")
    dropout.op_type = "Identity"
    del dropout.input[1:], model.graph.initializer[:2]
    return model


def normalized(seed=0):
    """A classifier with running statistics."""
    model = parse("""normalized (float[batch, 16] x) => (float[batch, 10] logits) {
        h = MatMul(x, w)
        logits, new_mean, new_var = BatchNormalization<training_mode = 1>(h, scale, bias, mean, var)
    }""")
    weights = {"w": np.random.default_rng(seed).standard_normal((16, 10)) / 4}
    weights |= {
        "scale": np.ones(10),
        "bias": np.zeros(10),
        "mean": np.zeros(10),
        "var": np.ones(10),
    }
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    return model


def compiled(model=None, optimizer=None, loss="cross_entropy:logits", **settings):
    optimizer = optimizer or ampc.optim.AdamW(0.01)
    model = plain_mlp() if model is None else model
    return ampc.decorate(optimizer, **settings).minimize(model, loss=loss)


def trainer_of(model=None, optimizer=None, **settings):
    return ampc.Trainer(compiled(model, optimizer, **settings), "cpu")


def batch(rows=8, seed=0):
    """Rows of a task that can be learnt: the label is the largest of the first ten features."""
    x = np.random.default_rng(seed).standard_normal((rows, 16)).astype(np.float32)
    return {"x": x, "labels": x[:, :10].argmax(1)}


def rows_of(feeds, part):
    return {name: array[part] for name, array in feeds.items()}


def change(trainer, start):
    """What training has done to the parameters: comparing those would hide a wrong update."""
    return {name: array - start[name] for name, array in trainer.parameters().items()}


def same_bits(left, right):
    return left.keys() == right.keys() and all(
        left[name].tobytes() == right[name].tobytes() for name in left
    )
