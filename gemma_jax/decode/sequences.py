"""The host's half of decoding: run chunks of steps, and record their tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np

from gemma_jax.decode.context import Context
from gemma_jax.decode.sampling import Sampling
from gemma_jax.decode.steps import CHUNK, Picks, Rows, decode
from gemma_jax.errors import GemmaJaxError


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_new_tokens: int
    top_logprobs: int = 0
    chunk: int = CHUNK  # Steps between two looks at the tokens.


@dataclass
class Output:
    """One sequence as it is being written."""

    prompt: list[int]
    key: np.ndarray
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    score: float | None = None

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens

    def add(self, picks: Picks, at: tuple[int, ...], settings: Settings) -> None:
        token, logprob = int(picks.token[at]), float(picks.logprob[at])
        require_finite(logprob, f"new token {len(self.tokens) + 1}")
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if settings.top_logprobs:
            best = zip(picks.top_tokens[at].tolist(), picks.top_logprobs[at].tolist(), strict=True)
            self.top_logprobs.append(dict(best))
        if settings.sampling.ends[token]:
            self.finish_reason = "stop"
        elif len(self.tokens) == settings.max_new_tokens:
            self.finish_reason = "length"

    def stop_after(self, count: int) -> None:
        del self.tokens[count:], self.logprobs[count:], self.top_logprobs[count:]
        self.finish_reason = "stop"


def require_finite(value: float, where: str) -> None:
    if not math.isfinite(value):
        raise GemmaJaxError(
            f"The model gave non-finite logits at {where}: its weights are damaged or its "
            "activations overflow. Run `gemma-jax verify` on it to find the place."
        )


def row_key(seed: int, prompt: list[int], sample: int) -> np.ndarray:
    """A row's random key, which depends on its prompt but not on its place in a batch."""
    return np.random.SeedSequence([sample, len(prompt), *prompt, seed]).generate_state(2)


def fresh_seed() -> int:
    seed = np.random.SeedSequence().generate_state(2)
    if jax.process_count() > 1:  # All processes must draw the same tokens.
        from jax.experimental import multihost_utils

        seed = multihost_utils.broadcast_one_to_all(seed)
    return int.from_bytes(np.asarray(seed).tobytes())


def as_rows(outputs: Sequence[Output], batch: int, vocab_size: int) -> Rows:
    """`outputs`, followed by dead rows up to `batch`."""
    rows = Rows(
        token=np.zeros(batch, np.int32),
        live=np.zeros(batch, bool),
        count=np.zeros(batch, np.int32),
        key=np.zeros((batch, 2), np.uint32),
        seen=np.zeros((batch, vocab_size), bool),
    )
    for index, output in enumerate(outputs):
        ids = output.ids
        rows.token[index], rows.live[index] = ids[-1], output.finish_reason is None
        rows.count[index], rows.key[index] = len(output.tokens), output.key
        rows.seen[index, ids] = True
    return rows


def start(context: Context, outputs: Sequence[Output], copies: int) -> int:
    """Prefill for `outputs`, in which each prompt comes `copies` times. Gives the batch size."""
    prompts = [output.ids[:-1] for output in outputs[::copies]]
    batch = copies << (len(prompts) - 1).bit_length()
    context.hold_rows(prompts, copies, batch)
    return batch


def advance(
    context: Context, outputs: Sequence[Output], batch: int, settings: Settings, steps: int
) -> None:
    """Add up to `steps` tokens to each unfinished output."""
    live = [output for output in outputs if output.finish_reason is None]
    steps = min(steps, settings.max_new_tokens - len(live[0].tokens))
    context.reserve(max(len(output.ids) for output in live) - 1 + steps, batch)
    rows = as_rows(outputs, batch, context.config.vocab_size)
    picks = context.run(decode, rows, settings.sampling, np.int32(steps), top=settings.top_logprobs)
    for row, output in enumerate(outputs):
        for step in range(steps):
            if output.finish_reason is None:
                output.add(picks, (step, row), settings)
    if batch == 1:
        context.ids = outputs[0].ids[:-1]


def sample(
    context: Context, outputs: Sequence[Output], copies: int, settings: Settings
) -> Iterator[None]:
    """Write `outputs` to their ends. It yields after each chunk, when the caller may stop some."""
    batch = start(context, outputs, copies)
    steps = 1  # The first token is shown at once.
    while any(output.finish_reason is None for output in outputs):
        advance(context, outputs, batch, settings, steps)
        steps = settings.chunk
        yield
