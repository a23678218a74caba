import dataclasses

import jax
import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import gemma_jax as gj
from gemma_jax.engine.sequence import Sequence
from gemma_jax.engine.speculative import PromptLookup
from tests import tiny
from tests.spies import counted


@pytest.fixture(scope="module")
def draft():
    """The model with noise on its weights, so that only some draft tokens are accepted."""
    _, ours = tiny.pair("gemma2")
    rng = np.random.default_rng(0)

    def shake(leaf):
        return np.asarray(leaf) * rng.normal(1, 0.03, leaf.shape).astype(np.float32)

    return ours.replace(params=jax.tree.map(shake, ours.params))


def test_greedy_output_with_a_draft_equals_the_reference_through_many_wraps(draft):
    theirs, ours = tiny.pair("gemma2")
    ids = tiny.random_ids(20)
    out, stats = counted(ours, ids, max_new_tokens=236, ignore_eos=True, draft=draft)
    assert out.tokens == tiny.reference_greedy(theirs, ids, 236)
    assert 236 / 5 + 5 < stats["row_steps"] < 236 * 0.8, "Only some should be accepted."
    assert stats["prefill_tokens"] == 19, "A wrong draft must not cost a new prefill."


def test_the_longest_wrong_draft_is_undone_at_every_place_in_the_ring(monkeypatch):
    theirs, ours = tiny.pair("gemma2")
    monkeypatch.setattr(PromptLookup, "propose", lambda self, request, count: [9] * count)
    ids = tiny.random_ids(5)
    out, stats = counted(ours, ids, max_new_tokens=70, ignore_eos=True, draft="prompt")
    assert out.tokens == tiny.reference_greedy(theirs, ids, 70)
    assert stats["row_steps"] > 60
    assert stats["prefill_tokens"] == 4


def test_seeded_samples_with_filters_and_stops_equal_those_without_a_draft(draft):
    _, ours = tiny.pair("gemma2")
    ours = dataclasses.replace(ours, stop_ids=(40, 41, 42))
    prompts = [tiny.random_ids(20), tiny.random_ids(4) * 5]
    options = {"max_new_tokens": 60, "temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.2}

    def sample(**more):
        outs = ours.generate(prompts, seed=3, num_return=2, **options, **more)
        return [(out.tokens, out.finish_reason) for pair in outs for out in pair]

    assert sample(draft=draft) == sample(draft="prompt") == sample()


def test_a_checked_token_has_the_models_distribution_not_the_drafts():
    theirs, ours = tiny.pair("gemma2")
    other, ids = tiny.pair("gemma2", seed=1)[1], tiny.random_ids(23)
    options = {"max_new_tokens": 3, "temperature": 4.0, "top_k": 3, "ignore_eos": True}
    outs = ours.generate(ids, num_return=200, seed=0, draft=other, **options)

    def top_three(ids):
        values, tokens = torch.tensor(tiny.reference_logits(theirs, ids)[-1]).topk(3)
        return zip(tokens.tolist(), (values.double() / 4).softmax(0).tolist(), strict=True)

    expected = {(a, b): p * q for a, p in top_three(ids) for b, q in top_three([*ids, a])}
    counts = [sum(tuple(out.tokens[:2]) == pair for out in outs) for pair in expected]
    assert chisquare(counts, [200 * p for p in expected.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 8, 1, 2, 3], [4, 5, 6, 9]),
        ([7, 8, 7, 8, 7, 8], [7, 8, 7, 8]),
        ([1, 2, 3, 9, 2, 3], []),
        ([1], []),
    ],
)
def test_prompt_lookup_continues_the_longest_earlier_match(ids, expected):
    assert PromptLookup().propose(Sequence(ids, 9), 4) == expected


def test_a_draft_with_another_vocabulary_is_refused():
    with pytest.raises(gj.GemmaJaxError, match="another vocabulary"):
        tiny.pair("gemma2")[1].generate([5], max_new_tokens=5, draft=gj.load("demo"))
