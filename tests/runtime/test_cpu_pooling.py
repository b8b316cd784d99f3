import numpy as np
import pytest

from ampc.graph.io.load import load_model
from ampc.graph.normalize import normalize
from ampc.runtime.cpu_pooling import speed_up_pools
from ampc.runtime.devices import emulating
from ampc.runtime.session import open_session
from tests.helpers import parse


def pool(settings, channels=3):
    model = load_model(
        parse(f"""g (float[n, {channels}, 6, 12] x) => (float[n, ?, ?, ?] y, int64[n, ?, ?, ?] i) {{
            y, i = MaxPool<{settings}>(x)
        }}""")
    )
    normalize(model)
    return model


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize(
    ("settings", "is_rewritten"),
    [
        ("kernel_shape = [2, 2], strides = [2, 2]", True),
        ("kernel_shape = [3, 4], strides = [3, 4], ceil_mode = 1", True),
        ('kernel_shape = [1, 3], strides = [1, 3], auto_pad = "SAME_UPPER"', True),
        ("kernel_shape = [4, 4], strides = [4, 4]", False),
        ("kernel_shape = [3, 3], strides = [2, 2]", False),
        ("kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1]", False),
        ("kernel_shape = [2, 2], strides = [2, 2], dilations = [2, 1]", False),
        ("kernel_shape = [2, 2], strides = [2, 2], storage_order = 1", False),
    ],
)
def test_the_same_maxima_and_the_same_winners_of_ties(settings, is_rewritten, channels):
    original, model = pool(settings, channels), pool(settings, channels)
    speed_up_pools(model)
    assert (len(model.graph) > 1) == is_rewritten
    feeds = {"x": np.random.default_rng(0).integers(-2, 2, (5, channels, 6, 12)).astype("f4")}
    results = (open_session(m, emulating()).run(["y", "i"], feeds) for m in (model, original))
    for got, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_nan_leaves_each_winner_in_its_window():
    model = pool("kernel_shape = [2, 2], strides = [2, 2]")
    speed_up_pools(model)
    x = np.full((2, 3, 6, 12), np.nan, np.float32)
    (winners,) = open_session(model, emulating()).run(["i"], {"x": x})
    _, _, rows, columns = np.unravel_index(winners, x.shape)
    np.testing.assert_array_equal([rows // 2, columns // 2], np.indices(winners.shape)[2:])
