"""Optimizers, weight decay, gradient clipping and learning-rate schedules."""

from ampc.step.schedules import Cosine, Linear, StepDecay, Warmup
from ampc.training.optim.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from ampc.training.optim.optimizers import SGD, Adam, AdamW, L1Decay, L2Decay, Momentum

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
