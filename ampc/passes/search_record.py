"""What the search for a plan within the tolerance did and found, as reports show it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchRecord:
    trials: int
    gradients: int
    """Backward passes."""
    cut_short: bool
    """It wanted more than ``max_trials``."""
    no_gradient: str | None
    """Why it had only trials to go by."""
    shares: dict[str, float]
    """Each node's estimated part in the squared error before the search, by name, largest first."""
