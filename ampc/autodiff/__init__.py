"""Reverse-mode differentiation of a graph, in standard ops."""

from ampc.autodiff import rules as _rules  # noqa: F401  (fills the table)
from ampc.autodiff.driver import differentiate
from ampc.autodiff.table import Forward, gradient_rule

__all__ = ["Forward", "differentiate", "gradient_rule"]
