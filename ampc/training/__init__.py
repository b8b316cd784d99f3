"""Building a training step: parameters, losses, loss scaling and the update."""
