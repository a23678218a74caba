"""How likely given tokens are. One chunk's logits exist at a time."""

import math
from dataclasses import dataclass

from gemma_jax.decode import steps
from gemma_jax.decode.context import Context
from gemma_jax.decode.sequences import require_finite


@dataclass(frozen=True)
class Score:
    tokens: list[int]  # The continuation's.
    logprobs: list[float]
    is_greedy: bool  # Whether greedy decoding would write it.

    @property
    def logprob(self) -> float:
        return math.fsum(self.logprobs)


def score(context: Context, prompt: list[int], continuation: list[int]) -> Score:
    """The context keeps what it can, so continuations of one prompt share its prefill."""
    inputs = (prompt[-1:] + continuation)[:-1]
    context.hold(prompt[:-1])
    context.reserve(len(prompt) - 1 + len(inputs))
    logprobs, is_greedy = [], True
    for (tokens, mask), (targets, _) in zip(
        context.chunks(inputs), context.chunks(continuation), strict=True
    ):
        chunk, greedy = context.run(steps.score, tokens, mask, targets)
        logprobs += chunk[mask].tolist()
        is_greedy &= bool(greedy[mask].all())
    require_finite(sum(logprobs), "the continuation")
    return Score(continuation, logprobs, is_greedy)
