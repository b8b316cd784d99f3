"""What the training passes tell each other. Values are held by name, since passes replace them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ampc.step.former import Former
from ampc.step.manifest import Adapters, Objective
from ampc.training.importers.origins import Origin


@dataclass
class Draft:
    """A step in the making. Each computed value named here is an output until the step is done."""

    loss: str
    forward: ir.Model
    """The model as it was given, less any backward pass, with every weight stored."""
    parameters: dict[str, Any]
    """Each trained input's fp32 starting value."""
    changing: tuple[str, ...] = ()
    """The stored tensors that a step may change: parameters, the model's state and statistics."""
    gradients: dict[str, str] = field(default_factory=dict)
    """By parameter. Empty until there is a backward pass."""
    state: dict[str, str] = field(default_factory=dict)
    """The model's own state: each input, and the output that it becomes on a good step."""
    starts: dict[str, Any] = field(default_factory=dict)
    """The starting value of each input in ``state``."""
    own_update: dict[str, str] = field(default_factory=dict)
    """If the model updates its parameters itself: by parameter, what that update reads as the
    gradient. It is a stand-in input at first, and the unscaled gradient after ``scale-loss``."""
    objective: Objective | None = None
    terms: tuple[Objective, ...] = ()
    denominator: str | None = None
    unsplittable: str | None = None
    stopped: tuple[str, ...] = ()
    """The Identity nodes at which the gradient stops, until there is a backward pass."""
    loss_graph: ir.Model | None = None
    """The fp32 nodes that lead from the values of ``forward`` to the loss and its count."""
    kept_outputs: tuple[str, ...] = ()
    """The model's other outputs, which the step returns too."""
    frozen: tuple[str, ...] = ()
    """The weights that would be trained by default, and are not."""
    constants: dict[str, str] = field(default_factory=dict)
    """The other stored tensors that a gradient reaches, and why each is no weight."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """What the exporter recorded of each stored tensor, such as its module path."""
    former: Former | None = None
    adapters: Adapters | None = None
    empty_cache: dict[str, str] = field(default_factory=dict)
    """A decoder's cache, which the step does without: each such input, and its output."""
    source: str | None = None
    """The file that the model came from."""
    scale: str | None = None
    """The input that the gradients are multiplied by."""
    master_grad: bool = False
    recomputes: bool = False
