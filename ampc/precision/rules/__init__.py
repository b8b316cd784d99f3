"""Safety rules: each finds one way in which 16 bits break a model, and says so."""

from ampc.precision.rules import (
    coverage,
    discrete,
    kernels,
    lengths,
    magnitudes,
    masks,
    measured,
    normalizing,
    slopes,
    stored,
    sums,
    updates,
)
from ampc.precision.rules.base import RULES, Findings, RuleContext, rule

__all__ = [
    "RULES", "Findings", "RuleContext", "coverage", "discrete", "kernels", "lengths", "magnitudes",
    "masks", "measured", "normalizing", "rule", "slopes", "stored", "sums", "updates",
]  # fmt: skip
