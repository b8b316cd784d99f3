"""Rewrites in fp32 that keep a model's meaning and make it cheaper or safer to lower."""
