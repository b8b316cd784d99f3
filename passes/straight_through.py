"""A gradient rule, as quantization-aware training needs it.

ampc compile MODEL -o STEP --loss LOSS --plugin passes/straight_through.py
"""

import ampc


@ampc.gradient_rule("Round")
def straight_through(op, dy):
    """Round's true gradient is zero. Pass it on instead, where the operand fits in an int8."""
    return op.b.Where(op.b.Abs(op.x) <= 127, dy, 0)
