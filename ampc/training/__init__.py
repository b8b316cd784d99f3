"""Losses, loss scaling, clipping, optimizers, and the step format."""
