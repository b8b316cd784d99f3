"""The rules' formulas, lowered to fp16 with a scaled loss and rounded truly."""

import numpy as np
import onnx
import pytest

import ampc
from tests.autodiff import cases
from tests.autodiff.checking import between, case, session
from tests.helpers import relative_error

CONSTANT_ROW = np.stack([between(-1, 1, 8), np.zeros(8, np.float32)])
HARD = {
    "a constant row under a tiny epsilon": case(
        "n = LayerNormalization<epsilon=1e-12>(x, s) y = Mul(n, mask)",
        x=CONSTANT_ROW,
        s=(8,),
        mask=[[1.0], [0.0]],
    ),
    "squares past the range": case(
        "y = RMSNormalization(x, s)", opset=23, x=between(-2, 2, 2, 8) * 1000, s=(8,)
    ),
    "cubes past the range": case(
        'g = Gelu<approximate="tanh">(x) y = Tanh(g)', x=np.array([-300, -1, 0.5, 300], "f")
    ),
    "a large divisor": case("y = Div(x, d)", x=between(1, 2, 4) * 900, d=between(1, 2, 4) * 400),
    "a maximum of rounded values": case("s = Sin(x) y = ReduceMax(s, a)", x=(4, 3), a=[1]),
    "a recurrent cell": cases.RECURRENT[0],
}


def gradients(item, **settings):
    feeds, proto = item.feeds(), item.proto(dynamic=False)
    trained = {name: array for name, array in feeds.items() if array.dtype.kind == "f"}
    labels = np.ones_like(session(proto).run(["y"], feeds)[0])
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in feeds.items())
    amp = ampc.decorate(ampc.optim.SGD(0.1), **settings)
    step = amp.minimize(proto, "mse:y", train=list(trained), probe=False)
    return ampc.Trainer(step, device="cpu").gradients({"labels": labels})


@pytest.mark.parametrize("name", HARD)
def test_gradients_survive_fp16(name):
    every_op_low = ampc.OpLists(low=["Mul", "Div", "Sub", "Add"])
    got = gradients(HARD[name], level="O2", op_lists=every_op_low, init_loss_scaling=256)
    assert relative_error(got, gradients(HARD[name], level="O0")) < 1e-2
