"""All that differs between the runtimes that a model can be made for."""

import importlib

from ampc.targets.target import Target

__all__ = ["Target", "find_target"]


def find_target(name: str) -> Target:
    """Each target is the ``TARGET`` of the module of its name."""
    target: Target = importlib.import_module(f"{__name__}.{name}").TARGET
    return target
