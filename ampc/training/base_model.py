"""Undoing, in a step, what was done to a model for inference: its cache, and its fused ops."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ampc.autodiff.driver import dependents
from ampc.autodiff.expand import dequantize_products, write_out_fused
from ampc.graph.query import ancestors, results, values_by_name
from ampc.support.errors import listing
from ampc.training.draft import Draft
from ampc.training.empty_cache import empty_cache
from ampc.training.importing import Imported

Say = Callable[[str], None]


def prepare_base(
    model: ir.Model, imported: Imported, draft: Draft, keep_cache: bool, warn: Say, note: Say
) -> None:
    if imported.gradients:  # the model's own backward pass has dealt with all this
        return
    if not keep_cache:
        needed = {*imported.roots, *imported.state, *imported.state.values()}
        draft.empty_cache = empty_cache(model, needed)
    if draft.empty_cache:
        note(f"the cache is empty in training, so a batch has no {listing(draft.empty_cache, 2)}")
    dequantize_products(model)
    if fused := [node for node in model.graph if node.domain == "com.microsoft"]:
        named = values_by_name(model.graph)
        active = dependents(model.graph, (named[name] for name in draft.parameters))
        upstream = ancestors(named[name] for name in imported.roots)
        # Those that no gradient passes are faster as they are.
        passed = [n for n in fused if n in upstream and not active.isdisjoint(results(n))]
        write_out_fused(model, passed, warn)
