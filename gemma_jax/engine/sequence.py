"""One sequence: what is asked of it, and what it has so far."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gemma_jax.errors import GemmaJaxError, NonFiniteError

# The most decode steps in one call. A sliding window has as many spare slots, so any can be undone.
MAX_STEPS = 16

NO_TOKEN = -1


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_new_tokens: int = 0
    stop_ids: tuple[int, ...] = ()
    suppressed_ids: tuple[int, ...] = ()
    top_logprobs: int = 0


class SampledToken(NamedTuple):
    token: int
    logprob: float  # NaN if any logit wasn't finite.
    top_logprobs: dict[int, float] | None = None  # The likeliest first.
    is_greedy: bool = True  # In scoring: whether it was the likeliest token.


class Constraint(Protocol):
    """A grammar or a ban. It depends on the last token, so its row takes one step a call."""

    allowed: np.ndarray  # A bit for each id, in uint32 words. There may be spare ones.

    def advance(self, token: int) -> None:
        """It raises `GemmaJaxError` if it can't go on."""


class Proposer(Protocol):
    """A source of draft tokens, for speculative decoding."""

    max_tokens: int  # Draft tokens in one round; under MAX_STEPS.

    def propose(self, sequence: "Sequence", count: int) -> list[int]: ...


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    key: tuple[int, int] = (0, 0)
    forced: list[int] | None = None  # Tokens to score, in place of drawing any.
    adapter: int = 0  # Its number among those stacked on the weights; 0 is none.
    cache_salt: str | None = None  # It shares cached prefixes only with sequences of this salt.
    after: "Sequence | None" = None  # It waits for that one's end, to reuse its row.
    constraint: Constraint | None = None
    proposer: Proposer | None = None
    completes_stop: Callable[[int], bool] | None = None  # Whether a token ends a stop string.
    stream_interval: int = MAX_STEPS  # The most decode steps between deliveries of its tokens.

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    is_greedy: bool = True
    score: float | None = None  # A beam's.
    cached_tokens: int = 0
    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    error: GemmaJaxError | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens == 0:
            self.finish_reason = "length"

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens

    @property
    def last_token(self) -> int:
        return (self.tokens or self.prompt)[-1]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.tokens)

    @property
    def is_penalized(self) -> bool:
        """Whether its next token is chosen by anything but the model's own scores."""
        sampling = self.sampling
        return bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.logit_bias
            or sampling.suppressed_ids
            or sampling.min_new_tokens > len(self.tokens)
            or self.constraint
        )

    def continued(self, tokens: list[int]) -> "Sequence":
        """A copy with more tokens and no callbacks, which samples as this one would from there."""
        so_far = self.tokens + tokens
        asked = self.prompt, self.max_new_tokens, self.sampling, self.key
        return Sequence(*asked, adapter=self.adapter, tokens=so_far)

    def add(self, sampled: SampledToken) -> None:
        if not math.isfinite(sampled.logprob):
            return self.fail_at(len(self.tokens) + 1)
        self.logprobs.append(sampled.logprob)
        self.is_greedy &= sampled.is_greedy
        if self.sampling.top_logprobs and sampled.top_logprobs is not None:
            best = itertools.islice(sampled.top_logprobs.items(), self.sampling.top_logprobs)
            self.top_logprobs.append(dict(best))
        self.tokens.append(sampled.token)  # Last, since another thread reads up to `len(tokens)`.
        is_stop_id = sampled.token in self.sampling.stop_ids
        if is_stop_id or (self.completes_stop and self.completes_stop(sampled.token)):
            self.finish_reason = "stop"
        elif self.remaining == 0:
            self.finish_reason = "length"
        elif self.constraint:
            try:
                self.constraint.advance(sampled.token)
            except GemmaJaxError as error:
                self.error, self.finish_reason = error, "error"

    def extend(self, sampled: list[SampledToken]) -> int:
        """Add tokens until the sequence ends, and return how many it took."""
        before = len(self.tokens)
        for token in sampled:
            if self.finish_reason is None:
                self.add(token)
        return len(self.tokens) - before

    def cancel(self) -> None:
        self.finish_reason = self.finish_reason or "cancelled"

    def fail_at(self, count: int) -> None:
        where = f"new token {count}" if self.forced is None else "the continuation"
        self.error = NonFiniteError(
            f"The model gave non-finite logits at {where}: its weights are damaged or its "
            "activations overflow. Run `gemma-jax verify` on it to find the place."
        )
        self.finish_reason = "error"


def random_key(seed: int, prompt: list[int], sample: int) -> tuple[int, int]:
    """A sequence's key, which depends on its prompt but not on its neighbours or its row."""
    high, low = np.random.SeedSequence([sample, len(prompt), *prompt, seed]).generate_state(2)
    return int(high), int(low)
