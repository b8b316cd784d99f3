"""Optimizers, weight decay, gradient clipping and learning-rate schedules."""

from ampc.training.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from ampc.training.optimizers import SGD, Adam, AdamW, L1Decay, L2Decay, Momentum
from ampc.training.schedules import Cosine, Linear, StepDecay, Warmup

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Cosine",
    "L1Decay",
    "L2Decay",
    "Linear",
    "Momentum",
    "StepDecay",
    "Warmup",
]
