"""Safety rules: each finds one way in which 16 bits break a model, and says so."""

from ampc.precision.rules import (
    discrete,
    kernels,
    magnitudes,
    masks,
    measured,
    normalizing,
    sums,
    updates,
)
from ampc.precision.rules.base import RULES, Findings, RuleContext, rule

__all__ = [
    "RULES", "Findings", "RuleContext", "discrete", "kernels", "magnitudes", "masks", "measured",
    "normalizing", "rule", "sums", "updates",
]  # fmt: skip
