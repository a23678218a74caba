import dataclasses
import itertools

import jax
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.engine import buckets
from gemma_jax.engine.runner import Runner
from tests import tiny
from tests.engine.models import LONG, NARROW, pair_of
from tests.spies import compilations, named


def greedy(model, prompt, count, **options):
    return model.generate(prompt, max_new_tokens=count, ignore_eos=True, **options)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_tokens_equal_the_reference_through_several_wraps(family):
    theirs, ours = tiny.pair(family)
    for length in (1, 7, 8, 9, 20):
        ids = tiny.random_ids(length, length)
        out = greedy(ours, ids, 60)
        assert out.tokens == tiny.reference_greedy(theirs, ids, 60)
        assert (out.text, out.finish_reason) == (None, "length")
    assert len(set(out.tokens)) > 8, "A model that repeats itself would prove little."


@pytest.mark.parametrize(("length", "new"), [(6400, 1150), (4000, 200)])
@pytest.mark.optimized
def test_the_real_window_of_4096_is_crossed_in_prefill_and_in_decoding(length, new):
    narrow = NARROW | {"num_attention_heads": 1}
    theirs, ours = tiny.pair(sliding_window=4096, max_position_embeddings=8192, **narrow)
    ids = tiny.random_ids(length)
    out = greedy(ours, ids, new)
    # The reference reads our whole text in one uncached pass, and must choose each token too.
    expected = tiny.reference_logits(theirs, ids + out.tokens[:-1])[length - 1 :]
    assert out.tokens == expected.argmax(-1).tolist()
    logprobs = np.asarray(jax.nn.log_softmax(expected)).max(-1)
    np.testing.assert_allclose(out.logprobs, logprobs, atol=1e-4 * np.abs(expected).max())


def test_a_row_is_the_same_alone_and_in_a_batch_in_any_order():
    theirs, ours = tiny.pair("gemma2")
    prompts = [tiny.random_ids(length, length) for length in (1, 5, 13, 170)]
    expected = [tiny.reference_greedy(theirs, ids, 30) for ids in prompts]
    for order in itertools.permutations(range(4), 3):
        outs = greedy(ours, [prompts[row] for row in order], 30)
        assert [out.tokens for out in outs] == [expected[row] for row in order]
    assert [out.tokens for out in greedy(ours, prompts * 5, 30)] == expected * 5


def test_rows_end_on_their_own():
    theirs, ours = tiny.pair("gemma2")
    prompts = [tiny.random_ids(6, seed) for seed in range(4)]
    full = [tiny.reference_greedy(theirs, ids, 30) for ids in prompts]
    stop = full[1][4]
    outs = dataclasses.replace(ours, stop_ids=(stop,)).generate(prompts, max_new_tokens=30)
    assert [out.tokens for out in outs] == [
        t[: t.index(stop) + 1] if stop in t else t for t in full
    ]
    assert {out.finish_reason for out in outs} == {"stop", "length"}


def test_twenty_prompts_and_temperatures_compile_each_layer_at_most_twelve_times():
    _, ours = pair_of("global", **LONG, intermediate_size=40)  # Its shapes follow the length.
    lengths = np.linspace(1, 1000, 20, dtype=int)
    with compilations() as events:
        for index, length in enumerate(lengths):
            greedy(ours, tiny.random_ids(length), 40, temperature=index / 10)
    assert 0 < named(events, "run_layer") <= 12 * len(set(ours.config.layers))
    with compilations() as events:
        for seed in range(5):
            options = {"top_k": 5 + seed, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
            ours.generate([7] * (seed + 2), max_new_tokens=9 + seed, seed=seed, **options)
    assert len(events) == named(events, "apply_penalties", "apply_filters") == 2


def test_6_and_42_layers_compile_the_same_programs_before_the_first_token():
    def programs(layers):
        demo = gj.load("demo")
        config = dataclasses.replace(demo.config, layer_kinds=("local", "global") * (layers // 2))
        params = dataclasses.replace(demo.params, layers=demo.params.layers[:2] * (layers // 2))
        with compilations() as events:
            greedy(demo.replace(config=config, params=params), [2, 9, 9], 1)
        return [event["fun_name"] for event in events]

    assert programs(6) == programs(42) != []


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 2.0, "top_k": 9, "seed": 1, "frequency_penalty": 1.0, "top_logprobs": 2}],
    ids=["greedy", "sampled"],
)
def test_the_scan_goes_on_as_the_stages_would(options, monkeypatch):
    _, ours = tiny.pair()
    by_stages = greedy(ours, tiny.random_ids(5), 40, **options)
    monkeypatch.setattr(buckets, "SCAN_AFTER", 7)
    with_scan = greedy(ours, tiny.random_ids(5), 40, **options)
    assert with_scan.tokens == by_stages.tokens
    np.testing.assert_allclose(with_scan.logprobs, by_stages.logprobs, atol=1e-3)


def test_the_scan_takes_over_at_the_same_token_cold_warm_and_streamed(monkeypatch):
    calls, decode = [], Runner.decode

    def recorded(runner, call):
        (sequence,) = call.sequences.values()
        calls.append((len(sequence.tokens), call.in_scan))
        return decode(runner, call)

    monkeypatch.setattr(Runner, "decode", recorded)
    model = gj.load("demo", dtype="bfloat16")
    options = {"max_new_tokens": 300, "temperature": 3.0, "seed": 0, "ignore_eos": True}
    cold, warm = (model.generate("one", **options) for _ in range(2))
    assert cold == warm
    assert "".join(model.stream("one", **options)) == cold.text
    assert all(in_scan == (tokens >= buckets.SCAN_AFTER) for tokens, in_scan in calls)
    assert calls.count((buckets.SCAN_AFTER, True)) == 3


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0}, {"num_beams": 4, "ignore_eos": True}], ids=str
)
def test_non_finite_logits_are_an_error_not_a_stream_of_token_0(options):
    _, ours = tiny.pair("gemma2")
    nan = ours.params.final_norm.at[3].set(np.nan)
    broken = ours.replace(params=dataclasses.replace(ours.params, final_norm=nan))
    with pytest.raises(gj.GemmaJaxError, match="non-finite logits at new token 1:"):
        broken.generate([5, 6], max_new_tokens=9, **options)


def test_the_whole_context_can_be_used():
    theirs, ours = tiny.pair("gemma2")
    ids = tiny.random_ids(250)
    assert greedy(ours, ids, 6).tokens == tiny.reference_greedy(theirs, ids, 6)
