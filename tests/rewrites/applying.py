"""Applies rewrites to a small graph, and compares the result with its source in fp32."""

import numpy as np

from ampc.graph.io.save import to_proto
from ampc.graph.tensors import LOW_TYPES
from ampc.graph.verify import verify
from ampc.passes.manager import load_normalized
from ampc.rewrite import rule
from ampc.rewrite.driver import Driver
from ampc.rewrite.fuse import fuse, fuse_kernels
from ampc.rewrite.fusions.masks import select_masks
from ampc.rewrite.hazards import avoid_hazards
from ampc.rewrite.journal import Journal
from ampc.rewrite.simplify.casts import remove_redundant_casts
from ampc.rewrite.simplify.sweep import simplify
from ampc.targets import find_target
from ampc.targets.target import Limits
from tests.conversion.judging import run_fp32
from tests.helpers import parse

TIGHT = Limits(split_pieces=3, uneven_concat_pieces=3, exactly_counted=2**24)
INPUTS = "float[N,4] x, float[4,4] w, float[N,T,4] z, float[2,2,4,6] image, int64[N,4] given"
CONSTANTS = """<
    float zero = {0}, float one = {1}, float two = {2}, float three = {3}, float half = {0.5},
    float back = {-0.5}, float root = {1.4142135}, float eps = {1e-5}, float[1,1,1] deep = {1e-5},
    float c = {0.044715}, float k = {0.7978846}, float loud = {100}, float huge = {1e6},
    float billion = {-1e9}, float least = {-3.4028234e38}, float mild = {-1e4}, bool on = {1},
    float[4] g = {1, -2, 3, 0.5}, float[2] pair = {0.5, 2}, float[2,2] square = {1, 2, 3, 4},
    float[4] causal = {0, 0, -1e9, -1e9}, int64[1] a0 = {0}, int64[1] last = {-1},
    int64[2] a01 = {0, 1}, int64[2] pairs = {-1, 2}, int64[2] halves = {2, 2},
    int64[4] no_pads = {0, 0, 0, 0}, int64[4] pads = {0, 1, 0, 0}, int64[4,1] rows = {1, 1, -1, 0},
    int64[2] fours = {4, 4}, int64[1,4] places = {1, 1, 3, 0}>"""


def feeds(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"x": (3, 4), "w": (4, 4), "z": (3, 5, 4), "image": (2, 2, 4, 6)}
    made = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return made | {"given": np.array([[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]])}


def model_of(body, opset=21, outputs="float[] y"):
    return parse(f"g ({INPUTS}) => ({outputs}) {CONSTANTS} {{ {body} }}", opset)


def assert_same(source, model, seed=0, tolerance=2e-5):
    verify(model)
    expected, actual = run_fp32(source, feeds(seed)), run_fp32(to_proto(model), feeds(seed))
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, strict=True)


def apply_stage(model, stage, journal):
    if stage is rule.FUSE:
        fuse(model, find_target("cuda"), True, journal)
    elif stage in (rule.FOLD, rule.KERNELS):
        fuse_kernels(model, find_target("cuda"), LOW_TYPES["float16"], True, journal)
    elif stage is rule.MASKS:
        select_masks(model, LOW_TYPES["float16"], journal)
    elif stage is rule.SIMPLIFY:
        simplify(model, journal)
    elif stage is rule.HAZARDS:
        avoid_hazards(model, journal)
    elif stage is rule.CLEAN:
        remove_redundant_casts(model, journal)
    else:
        driver = Driver(model, rule.of_stage(stage), journal)
        driver.scope.memo.update({Limits: TIGHT, "batches": set()})
        driver.sweep()


def rewritten_by(name, source, prepare=None):
    """The model after this rewrite alone, and whether it applied."""
    model, journal = load_normalized(source), Journal(without=set(rule.REWRITES) - {name})
    if prepare:
        prepare(model)
    apply_stage(model, rule.REWRITES[name].stage, journal)
    return model, bool(journal.applied)
