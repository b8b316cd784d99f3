"""What attention's rewrites leave in ``node.meta``, for the planner and for each other."""

FLOOR = -(2.0**15)
"""A hidden key's bias: far below any fp16 score, yet a score can be added to it in fp16."""

FITS_16_BITS = "ampc.fits_16_bits"
"""True on a node that bounds a mask, so that 16 bits hold its result whatever it reads. If it is
not lowered to fp16 after all, the cast pass deepens its ``FLOOR``."""

FUSES_ATTENTION = "ampc.fuses_attention"
"""True on an attention op that a rewrite built. Each of its rows of weights adds up to 1."""
