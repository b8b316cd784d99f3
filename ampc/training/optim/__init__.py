"""Optimizers and gradient clipping, as graph code."""
