"""Speculative decoding: propose draft tokens cheaply, then verify them all in one pass.

At each place the model draws its token just as it would with no draft, with the same key, and a
draft token is accepted if it equals that one. So the output is the plain loop's, sampled or greedy.
A draft model draws with that key too, so the two agree as often as their distributions allow.
"""

import dataclasses

import numpy as np

from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.runner import Weights
from gemma_jax.engine.sequence import Sequence


class PromptLookup:
    """Proposes that the text goes on as it did when its last few tokens last appeared."""

    max_tokens = 15
    _SHORTEST, _LONGEST = 3, 12

    def __init__(self) -> None:
        self._needed = self._SHORTEST  # How many tokens must match for a draft to be proposed.
        self._last: tuple[int, list[int]] | None = None  # The last draft's position and tokens.

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        ids = sequence.ids
        if self._last:  # Verifying costs a CPU three steps, so a poor draft raises the bar.
            at, expected = self._last
            good = ids[at : at + 3] == expected[:3]
            self._needed = self._SHORTEST if good else min(self._needed + 1, self._LONGEST)
            self._last = None
        array, matched = np.array(ids), 0
        ends = np.arange(len(ids) - 1)  # Of the earlier places that match the last tokens.
        while matched < min(self._LONGEST, len(ids)):
            longer = ends[(ends >= matched) & (array[ends - matched] == ids[-1 - matched])]
            if not longer.size:
                break
            ends, matched = longer, matched + 1
        if matched < self._needed:
            return []
        draft_tokens = np.resize(array[ends[-1] + 1 :], count).tolist()  # A short period repeats.
        self._last = (len(ids), draft_tokens)
        return draft_tokens


class DraftModel:
    """Proposes with a smaller model that has the same tokenizer, on an engine of one row."""

    max_tokens = 4

    def __init__(self, draft: Weights, vocab_size: int) -> None:
        """Models of one family may pad their vocabularies differently."""
        self._draft, self._vocab_size = draft, min(vocab_size, draft.config.vocab_size)
        self._core = EngineCore(draft, batch_size=1)

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        too_long = sequence.length + count >= self._draft.config.context_length
        if too_long or max(sequence.ids) >= self._vocab_size:
            return []
        # One step more than is used: if all are accepted, the cache then holds the last of them.
        ahead = sequence.continued([])
        ahead.max_new_tokens = len(sequence.tokens) + count + 1
        ahead.sampling = dataclasses.replace(sequence.sampling, stop_ids=(), top_logprobs=0)
        self._core.add(ahead)
        self._core.run_until(lambda: not self._core.busy)
        draft_tokens = ahead.tokens[len(sequence.tokens) :][:count]
        return draft_tokens if max(draft_tokens, default=0) < self._vocab_size else []
