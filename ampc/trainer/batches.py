"""Checks on the batches that a Trainer is given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.data.feeds import Feeds, conform
from ampc.step.manifest import Manifest
from ampc.support.errors import AmpcError, listing

Batches = Mapping[str, Any] | Iterable[Mapping[str, Any]]
"""One batch, or several."""


def each_batch(feeds: Batches) -> Iterable[Mapping[str, Any]]:
    if isinstance(feeds, Mapping):
        return [feeds]
    if isinstance(feeds, str | bytes | np.ndarray) or not isinstance(feeds, Iterable):
        raise AmpcError(f"a batch maps input names to arrays; it is not a {type(feeds).__name__}")
    return feeds


def prepared(feeds: Any, inputs: Sequence[ir.Value], manifest: Manifest) -> Feeds:
    batch = conform(feeds, inputs, where="the batch")
    if cached := [name for name in manifest.empty_cache if np.size(feeds.get(name, ()))]:
        raise AmpcError(
            f"the batch has a cache, {listing(cached, 2)}, and the step starts from an empty one; "
            "compile it with keep_cache to train on that"
        )
    for name, item in batch.items():
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            raise AmpcError(f"the input {name!r} is not a numeric tensor, which training needs")
    if not row_count(batch, manifest):
        raise AmpcError("the batch has no rows")
    return batch


def row_count(batch: Feeds, manifest: Manifest) -> int:
    """The length of the labels, or else of the first input that has one."""
    names = [manifest.objective.labels, *batch] if manifest.objective else batch
    return next((len(batch[name]) for name in names if name in batch and batch[name].ndim), 1)
