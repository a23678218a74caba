"""Speculative decoding: guess some tokens cheaply, then check them all in one pass.

At each place the model draws its token just as it would without guesses, with the same key, and a
guess stands if it equals that token. So the output is the plain loop's, sampled or greedy. A draft
model draws with that key too, which makes the two agree as often as their distributions allow.
"""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from gemma_jax.decode.context import Context
from gemma_jax.decode.sequences import Output, Settings, advance, as_rows
from gemma_jax.decode.steps import check_guesses


class Guesser(Protocol):
    most: int  # Guesses in one round; under SPARE_SLOTS, so that wrong ones can be undone.

    def guess(self, output: Output, count: int) -> list[int]: ...


class PromptLookup:
    """Guesses that the text goes on as it did when its last few tokens last appeared."""

    most = 15
    _SHORTEST, _LONGEST = 3, 12

    def __init__(self) -> None:
        self._needed = self._SHORTEST
        self._last: tuple[int, list[int]] | None = None

    def guess(self, output: Output, count: int) -> list[int]:
        ids = output.ids
        if self._last:  # A check costs a CPU three steps, so after a poor guess ask for more proof.
            at, expected = self._last
            good = ids[at : at + 3] == expected[:3]
            self._needed = self._SHORTEST if good else min(self._needed + 1, self._LONGEST)
            self._last = None
        array, ends, matched = np.array(ids), np.arange(len(ids) - 1), 0
        while matched < min(self._LONGEST, len(ids)):
            longer = ends[(ends >= matched) & (array[ends - matched] == ids[-1 - matched])]
            if not longer.size:
                break
            ends, matched = longer, matched + 1
        if matched < self._needed:
            return []
        guesses = np.resize(array[ends[-1] + 1 :], count).tolist()  # A short period repeats.
        self._last = (len(ids), guesses)
        return guesses


class DraftModel:
    """Guesses with a smaller model that has the same tokenizer."""

    most = 4

    def __init__(self, context: Context, settings: Settings) -> None:
        self._context = context
        # Models of one family may pad their vocabularies differently.
        ends = np.zeros(context.config.vocab_size, bool)
        self._settings = dataclasses.replace(
            settings, sampling=settings.sampling._replace(ends=ends), top_logprobs=0
        )

    def guess(self, output: Output, count: int) -> list[int]:
        config, ids = self._context.config, output.ids
        if len(ids) + count > config.context_length or max(ids) >= config.vocab_size:
            return []
        ahead = Output(output.prompt, output.key, list(output.tokens))
        self._context.hold(ids[:-1])
        # One step more than is used: if all guesses stand, the cache then holds the last of them.
        advance(self._context, [ahead], 1, self._settings, count + 1)
        return ahead.tokens[len(output.tokens) :][:count]


def speculate(
    context: Context, output: Output, guesser: Guesser, settings: Settings
) -> Iterator[None]:
    """Like `sample`, for one sequence."""
    vocab_size = context.config.vocab_size
    while output.finish_reason is None:
        context.hold(output.ids[:-1])  # This also undoes the guesses that were wrong.
        room = min(guesser.most, settings.max_new_tokens - len(output.tokens) - 1)
        guesses = guesser.guess(output, room) if room and output.tokens else []
        if not guesses or max(guesses) >= vocab_size:
            advance(context, [output], 1, settings, 1)
            yield
            continue
        futures = [
            Output(output.prompt, output.key, output.tokens + guesses[:count])
            for count in range(len(guesses) + 1)
        ]
        context.reserve(len(futures[-1].ids))
        rows = as_rows(futures, guesser.most + 1, vocab_size)
        picks = context.run(check_guesses, rows, settings.sampling, top=settings.top_logprobs)
        for index, guess in enumerate([*guesses, None]):
            output.add(picks, (index,), settings)
            if output.finish_reason or output.tokens[-1] != guess:
                break
        context.ids = output.ids[:-1]
        yield
