"""Notes that passes leave for later passes, as keys of ``node.meta`` and ``model.meta``."""

from __future__ import annotations

import enum
from typing import NamedTuple

import onnx_ir as ir

ROLE = "ampc.role"
"""A ``Role``. Unmarked nodes are forward nodes."""

ORIGINS = "ampc.origins"
"""The model's own nodes that this one replaces or differentiates, whose settings it inherits."""

KEEP_FP32 = "ampc.keep_fp32"
"""Why the node must stay fp32 at every level."""

COMPUTES_THE_LOSS = "it computes the loss"
"""The reason that a loss's own nodes give."""

ON_LOGITS = "ampc.on_logits"
"""True on a node of a cross-entropy, or of its gradient, that is as safe in 16 bits as the logits
are. Being part of the loss does not keep it fp32."""

SUMS_GRADIENTS = "ampc.sums_gradients"
"""True on a node that adds up the gradients of one value."""

AT_INFERENCE = "ampc.at_inference"
"""What stands for the node's result when not training: an operand's index, or an input's name."""

STOPS_GRADIENT = "ampc.stops_gradient"
"""True on an Identity that passes no gradient back. No rewrite takes it or looks through it."""

PADDING_ROW = "ampc.padding_row"
"""On a Gather along axis 0: the index of a row to which it passes no gradient."""

FILLS_MASK = "ampc.fills_mask"
"""A ``MaskFill``, on a Where that masks scores. If the result is lowered, the cast pass sets the
fill to the 16-bit type's lowest number."""

FITS_16_BITS = "ampc.fits_16_bits"
"""True on a node that bounds a mask, so that 16 bits hold its result whatever it reads. If it is
lowered to bf16, the cast pass deepens its ``MASK_FLOOR``."""

FUSES_ATTENTION = "ampc.fuses_attention"
"""True on the node that gives the result of an attention that a rewrite fused."""

MASK_FLOOR = -(2.0**15)
"""A hidden key's bias: far below any fp16 score, yet a score can be added to it in fp16."""

INHERITED = (ROLE, KEEP_FP32, ON_LOGITS, SUMS_GRADIENTS)
"""The marks that a node passes on to those that replace it."""

PARAMETERS = "ampc.parameters"
"""In ``model.meta``: the names of the trained inputs. One that all nodes read in 16 bits is given
that type by the cast pass. Until the step is finished, each holds its starting value."""

GIVEN_NODES = "ampc.given_nodes"
"""In ``model.meta``: the nodes that the model had, for users' globs to match even after a rewrite
has dropped them."""

GIVEN_TENSORS = "ampc.given_tensors"
"""In ``model.meta``: likewise, the names of its tensors."""

ANY_TYPE_OUTPUTS = "ampc.any_type_outputs"
"""In ``model.meta``: the names of outputs that may have whichever float type they come in."""


class Role(enum.Enum):
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    UPDATE = "update"


class MaskFill(NamedTuple):
    position: int
    """Among the Where's operands. The other branch holds the scores."""
    number: float
    is_added: bool = False
    """Whether a masked entry is its score plus ``number``, and not ``number`` alone."""


def role(node: ir.Node) -> Role:
    found: Role = node.meta.data.get(ROLE, Role.FORWARD)  # a miss in meta.get is slow
    return found


def lineage(node: ir.Node) -> tuple[ir.Node, ...]:
    """The node, and those it derives from."""
    return (node, *node.meta.get(ORIGINS, ()))
