"""Holding a set of models to recorded baselines."""
