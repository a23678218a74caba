import jax
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from gemma_jax.api.options import GenerationOptions
from gemma_jax.engine.penalties import penalize
from gemma_jax.engine.runner import stack_sampling
from gemma_jax.engine.sequence import SamplingParams, Sequence
from gemma_jax.model.sampler import SamplingFlags, choose, filtered_weights, log_softmax
from gemma_jax.ops.target import Program, Target
from tests import tiny
from tests.spies import counted


def _weights(logits, seen, penalty, sampling):
    return filtered_weights(penalize(logits, seen, penalty), sampling, SamplingFlags.of(sampling))


FORMS = [Program(_weights, Target(platform)) for platform in ("cpu", "gpu")]


def stacked(options, vocab_size, rows=1):
    sampling = SamplingParams(
        temperature=options.sampling_temperature,
        top_k=min(options.top_k or 0, vocab_size),
        top_p=options.top_p or 1.0,
        min_p=options.min_p or 0.0,
    )
    return stack_sampling([Sequence([0], 1, sampling, key=(1, 2))] * rows)


def reference_distribution(logits, history, options):
    """transformers' processors, in the order that its `generate` applies them, in float64."""
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        transformers.TemperatureLogitsWarper(options.sampling_temperature),
        options.top_k and transformers.TopKLogitsWarper(options.top_k),
        options.top_p and transformers.TopPLogitsWarper(options.top_p),
        options.min_p and transformers.MinPLogitsWarper(options.min_p),
    ]
    chain = transformers.LogitsProcessorList(filter(None, processors))
    return chain(torch.tensor([history]), torch.tensor(logits).double()).softmax(-1).numpy()


def assert_same_distribution(logits, history, options):
    seen = np.isin(np.arange(logits.size), history)[None]
    expected = reference_distribution(logits, history, options)
    penalty = np.float32([options.repetition_penalty])
    for weights in FORMS:
        ours = np.asarray(weights(logits, seen, penalty, stacked(options, logits.size)), np.float64)
        assert np.array_equal(ours > 0, expected > 0)
        np.testing.assert_allclose(ours / ours.sum(), expected, rtol=1e-4)


@pytest.mark.optimized
@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    shift=st.sampled_from([-20, 0, 20]),
    temperature=st.sampled_from([None, 0.5, 1.7]),
    top_k=st.sampled_from([None, 1, 7, 699, 700, 5000]),
    top_p=st.sampled_from([1e-9, 0.3, 0.9, 0.999, 1.0]),
    min_p=st.sampled_from([None, 0.02, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 0.8, 1.3]),
)
def test_filtered_distributions_equal_transformers(seed, shift, **options):
    logits = np.random.default_rng(seed).normal(shift, 2, (1, 700)).astype(np.float32)
    assert_same_distribution(logits, tiny.random_ids(90, seed, 700), GenerationOptions(**options))


@pytest.mark.optimized
@pytest.mark.parametrize("top_p", [0.5, 0.9, 0.95])
def test_top_p_is_exact_when_it_keeps_thousands_of_256000_tokens(top_p):
    logits = np.random.default_rng(0).normal(0, 3, (1, 256_000)).astype(np.float32)
    assert_same_distribution(logits, [0], GenerationOptions(top_p=top_p))


@pytest.mark.optimized
def test_a_long_tail_of_tiny_probabilities_is_not_rounded_away():
    logits = np.full((1, 262_144), -17.0, np.float32)
    logits[0, 0] = 0
    expected = torch.tensor(logits).double().log_softmax(-1).numpy()
    np.testing.assert_allclose(Program(log_softmax, Target("cpu"))(logits), expected, atol=1e-5)


@pytest.mark.optimized
def test_draws_follow_the_distribution_across_blocks_and_steps():
    logits = np.random.default_rng(0).normal(0, 1.5, (1, 1300)).astype(np.float32)
    options, draws = GenerationOptions(temperature=0.8, top_k=40), 6000
    sampling = stacked(options, 1300, draws)
    tokens = jax.jit(choose)(
        logits.repeat(draws, 0), sampling, np.arange(draws), SamplingFlags.of(sampling)
    )
    counts = np.bincount(tokens, minlength=1300)
    expected = reference_distribution(logits, [0], options)[0]
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 1e-3


def test_a_seeded_row_is_the_same_alone_and_in_a_batch():
    _, ours = tiny.pair("gemma2")
    prompts = [tiny.random_ids(length, length) for length in (3, 20, 9)]
    options = {"max_new_tokens": 30, "temperature": 3.0, "top_p": 0.95, "ignore_eos": True}

    def alone(**seed):
        return [ours.generate(ids, **options, **seed).tokens for ids in prompts]

    assert [out.tokens for out in ours.generate(prompts, seed=7, **options)] == alone(seed=7)
    assert alone(seed=7) != alone(seed=8)
    assert alone() != alone()
    first, second = ours.generate(prompts[:1] * 2, **options)
    assert first.tokens != second.tokens


def test_several_samples_differ_and_come_from_one_prefill():
    theirs, ours = tiny.pair("gemma2")
    ids = tiny.random_ids(50)
    outs, stats = counted(ours, ids, max_new_tokens=12, temperature=3.0, seed=0, num_return=4)
    assert stats["prefill_tokens"] == 49
    assert len({tuple(out.tokens) for out in outs}) == 4
    for out in outs:
        expected = torch.tensor(tiny.reference_logits(theirs, ids + out.tokens)).log_softmax(-1)
        chosen = expected[np.arange(len(out.tokens)) + 49, out.tokens]
        np.testing.assert_allclose(out.logprobs, chosen, atol=2e-3)


def test_a_repetition_penalty_gives_the_reference_tokens_and_the_models_own_logprobs():
    theirs, ours = tiny.pair("gemma2")
    ids, options = tiny.random_ids(20), {"max_new_tokens": 40, "repetition_penalty": 1.8}
    out = ours.generate(ids, top_logprobs=3, ignore_eos=True, **options)
    expected = theirs.generate(torch.tensor([ids]), eos_token_id=None, **options)
    assert out.tokens == expected[0, 20:].tolist() != tiny.reference_greedy(theirs, ids, 40)
    logprobs = torch.tensor(tiny.reference_logits(theirs, ids + out.tokens)[19:-1]).log_softmax(-1)
    np.testing.assert_allclose(out.logprobs, logprobs[np.arange(40), out.tokens], atol=2e-3)
    best = logprobs.topk(3)
    assert [list(top) for top in out.top_logprobs] == best.indices.tolist()
    np.testing.assert_allclose(
        [[*top.values()] for top in out.top_logprobs], best.values, atol=2e-3
    )
