import pytest

from ampc.api import extend
from ampc.autodiff import table
from ampc.passes import registry
from ampc.precision import rules
from ampc.rewrite.rule import REWRITES


@pytest.fixture(autouse=True)
def forget_extensions():
    """Passes and rules are registered for the whole process."""
    for name in registry.BUILT_IN:
        registry.find_pass(name)
    stores = (
        registry._passes, rules.RULES, table.RULES, table.EXPANSIONS, table.NO_GRADIENT,
        extend._loaded,
    )  # fmt: skip
    before = [store.copy() for store in stores]
    yield
    for store, contents in zip(stores, before, strict=True):
        store.clear()
        store.update(contents)
    for name in [name for name, found in REWRITES.items() if not found.is_built_in]:
        del REWRITES[name]  # built-in ones register as their modules load, perhaps during a test
    extend._load_entry_points.cache_clear()
