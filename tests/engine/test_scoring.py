import math

import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax.api.generation import core_for, run_in_order
from gemma_jax.api.options import GenerationOptions
from gemma_jax.api.request import Request
from tests import tiny


def reference_logprobs(theirs, prompt, continuation):
    logits = tiny.reference_logits(theirs, prompt + continuation)[len(prompt) - 1 : -1]
    return torch.tensor(logits).log_softmax(-1)[range(len(continuation)), continuation].numpy()


def test_continuations_score_as_in_the_reference_and_share_their_prompts_prefill():
    theirs, ours = tiny.pair("gemma2")
    prompt = tiny.random_ids(30)
    endings = [tiny.reference_greedy(theirs, prompt, 5), [9], tiny.random_ids(170, 1)]
    scores = ours.score(prompt, endings)
    none = GenerationOptions(max_new_tokens=0)
    requests = [Request(ours, prompt + ending, none, scored_from=30) for ending in endings]
    core = core_for(ours, requests, None)
    list(run_in_order(core, requests))
    assert core.stats()["prefill_tokens"] == 29 + sum(map(len, endings))
    assert [score.is_greedy for score in scores] == [True, False, False]
    for ending, score in zip(endings, scores, strict=True):
        expected = reference_logprobs(theirs, prompt, ending)
        np.testing.assert_allclose(score.logprobs, expected, atol=3e-3)
        assert score.logprob == pytest.approx(expected.sum(), rel=1e-4)
    pairs = ours.score([prompt, prompt[:20], prompt], endings[::-1])
    assert pairs[1].logprob == pytest.approx(reference_logprobs(theirs, prompt[:20], [9])[0], 1e-4)
    assert pairs[2].logprob == pytest.approx(scores[0].logprob, abs=1e-3)


def test_perplexity_of_a_text_longer_than_the_context_goes_by_windows():
    theirs, ours = tiny.pair("gemma2")
    ids = tiny.random_ids(600)
    perplexity = ours.perplexity(ids)
    windows = [ids[first : first + 256] for first in (0, 255, 510)]
    total = sum(reference_logprobs(theirs, part[:1], part[1:]).sum() for part in windows)
    assert math.log(perplexity) == pytest.approx(-total / 599, rel=1e-4)


def test_scoring_refuses_what_it_cannot_do():
    _, ours = tiny.pair("gemma2")
    assert ours.score([5], []).logprob == 0
    assert ours.score([], []) == []
    with pytest.raises(gj.GemmaJaxError, match="2 prompts but 3 continuations"):
        ours.score([[5]] * 2, [[6]] * 3)
    with pytest.raises(gj.GemmaJaxError, match="context of 256"):
        ours.score([5] * 200, [6] * 57)
