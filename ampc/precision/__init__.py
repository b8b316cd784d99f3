"""Deciding a precision, with a reason, for every node. Only ``casting`` changes types."""
