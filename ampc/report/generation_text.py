"""How two decoders' greedy generations compare, in words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ampc.runtime.generation import Continuation, Generation

_MOST_PROMPTS = 8


def generation_lines(generation: Generation) -> Iterator[str]:
    prompts = generation.prompts
    tokens = f"{generation.tokens} greedy token{'s' * (generation.tokens > 1)}"
    scope = f"{len(prompts)} prompt{'s' * (len(prompts) != 1)}"
    differing = [(n, prompt) for n, prompt in enumerate(prompts, 1) if prompt.parts_at is not None]
    if not differing:
        margins = [margin for prompt in prompts for margin in prompt.margins]
        closest = f"; the closest choice led by {min(margins):.2g}" if margins else ""
        yield f"generated the same {tokens} from {scope}{closest}"
        return
    yield f"generated {tokens}, which DIFFER on {len(differing)} of {scope}"
    for number, prompt in differing[:_MOST_PROMPTS]:
        yield f"            prompt {number}, {_parting(prompt)}"
    if len(differing) > _MOST_PROMPTS:
        yield f"            and {len(differing) - _MOST_PROMPTS} more"


def _parting(prompt: Continuation) -> str:
    index = prompt.parts_at
    assert index is not None
    if prompt.problem:
        return f"token {index + 1}: {prompt.problem}"
    lead = f", which led it by {prompt.margins[index]:.2g}" if prompt.margins else ""
    return f"token {index + 1}: {prompt.actual[index]} instead of {prompt.expected[index]}{lead}"
