import pytest

import ampc.autodiff
import ampc.rewrite.tails
import ampc.runtime.cpu_kernels
import ampc.runtime.cpu_pooling
import ampc.training.batch_sums  # noqa: F401  (each registers rewrites)
from ampc.rewrite.rule import REWRITES


@pytest.fixture(autouse=True)
def forget_rewrites():
    """Rewrites are registered for the whole process."""
    yield
    for name in [name for name, found in REWRITES.items() if not found.is_built_in]:
        del REWRITES[name]
