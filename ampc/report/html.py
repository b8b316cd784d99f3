"""Reports as single HTML files that need no network."""

from __future__ import annotations

from ampc.report.conversion_view import conversion_page
from ampc.report.training_view import training_page

__all__ = ["conversion_page", "training_page"]
