"""Exact rescaling: a stream that overflows is carried at a power of two of its size."""
