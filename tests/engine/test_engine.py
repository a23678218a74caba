"""`gj.Engine` on real programs, against transformers."""

import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.api import loaded
from tests import tiny
from tests.engine.models import LONG, NARROW
from tests.spies import compilations, counted, named

OPTIONS = [
    {},
    {"temperature": 2.0, "seed": 1},
    {"top_k": 5, "temperature": 3.0, "seed": 2},
    {"top_p": 0.8, "min_p": 0.01, "seed": 3},
    {"repetition_penalty": 1.5, "ignore_eos": True},
]


@pytest.fixture(scope="module")
def demo():
    return gj.load("demo")


@pytest.mark.parametrize(("family", "batch_size"), [("gemma2", 1), ("gemma2", 3), ("gemma3", 8)])
def test_under_random_load_a_request_equals_itself_alone_and_the_uncached_pass(family, batch_size):
    theirs, ours = tiny.pair(family)
    ours = dataclasses.replace(ours, stop_ids=(40, 41, 42))
    rng, texts = random.Random(batch_size), [tiny.random_ids(150, seed) for seed in range(3)]
    sent = []
    with gj.Engine(ours, batch_size=batch_size) as engine:
        for number in range(40):
            prompt = rng.choice(texts)[: rng.choice([1, 9, 60, 150])]
            prompt += tiny.random_ids(rng.choice([0, 2, 40]), 100 + number)
            options = {"max_new_tokens": rng.randint(1, 60), **rng.choice(OPTIONS)}
            request = engine.submit(prompt, **options)
            if rng.random() < 0.15:
                request.cancel()
                continue
            sent.append((prompt, options, request))
            if rng.random() < 0.2:
                rng.choice(sent)[2].result()
        outs = [request.result() for _, _, request in sent]
        assert engine.stats()["reused_tokens"] >= sum(out.cached_tokens for out in outs) > 500
    for (prompt, options, _), out in zip(sent, outs, strict=True):
        alone = ours.generate(prompt, **options)
        assert (out.tokens, out.finish_reason) == (alone.tokens, alone.finish_reason)
        logits = tiny.reference_logits(theirs, prompt + out.tokens[:-1])[len(prompt) - 1 :]
        expected = np.asarray(jax.device_get(logits), np.float64)
        expected -= np.logaddexp.reduce(expected, -1, keepdims=True)
        chosen = expected[np.arange(len(out.tokens)), out.tokens]
        np.testing.assert_allclose(out.logprobs, chosen, atol=1e-4 * np.abs(logits).max())


def test_a_mixed_load_of_200_requests_compiles_each_layer_at_most_20_times_and_keeps_rows_busy():
    _, ours = tiny.pair(**LONG, intermediate_size=24)  # No other test has compiled for it.
    rng, start = random.Random(0), tiny.random_ids(90)
    with compilations() as events, gj.Engine(ours) as engine:
        requests = [
            engine.submit(
                rng.choice([start, []])
                + tiny.random_ids(rng.choice([3, 30, 200, 900]), number + 1),
                max_new_tokens=rng.randint(1, 120),
                top_logprobs=rng.choice([0, 0, 1, 5]),
                **rng.choice(OPTIONS),
            )
            for number in range(200)
        ]
        written = sum(len(request.result().tokens) for request in requests)
        stats = engine.stats()
    assert 0 < named(events, "run_layer") <= 20 * len(set(ours.config.layers))
    assert named(events, "decode") == 0
    assert written == stats["new_tokens"] >= 0.85 * stats["row_steps"]
    assert (stats["running"], stats["waiting"]) == (0, 0)


def test_rows_move_whole_when_the_cache_grows_past_a_wrapped_ring_and_a_block():
    theirs, ours = tiny.pair(**NARROW, max_position_embeddings=2048, sliding_window=300)
    start = tiny.random_ids(400)
    prompts = [start + tiny.random_ids(9, seed) for seed in (1, 2)]
    with gj.Engine(ours, batch_size=2) as engine:
        engine.submit(prompts[0][:-1], max_new_tokens=1).result()  # The cache has 512 slots.
        requests = [
            engine.submit(prompt, max_new_tokens=130, ignore_eos=True) for prompt in prompts
        ]
        outs = [request.result() for request in requests]
    assert [out.cached_tokens for out in outs] == [408, 400]
    for prompt, out in zip(prompts, outs, strict=True):
        logits = tiny.reference_logits(theirs, prompt + out.tokens[:-1])[len(prompt) - 1 :]
        assert out.tokens == logits.argmax(-1).tolist()


def test_a_row_that_fails_fails_alone_and_leaves_nothing_behind():
    theirs, ours = tiny.pair("llama")  # Its head is not its embedding.
    poisoned = ours.params.embedding.at[0].set(np.nan)
    broken = ours.replace(params=dataclasses.replace(ours.params, embedding=poisoned))
    start = tiny.random_ids(30)
    good = [start + tiny.random_ids(3, seed) for seed in range(1, 6)]
    options = {"max_new_tokens": 6, "ignore_eos": True}
    with gj.Engine(broken, batch_size=2) as engine:
        bad = engine.submit(start + [0] * 40, **options)
        requests = [engine.submit(prompt, **options) for prompt in good]
        with pytest.raises(gj.GemmaJaxError, match="non-finite logits at new token 1"):
            bad.result()
        found = [request.result().tokens for request in requests]
    assert found == [tiny.reference_greedy(theirs, prompt, 6) for prompt in good]
    with pytest.raises(gj.GemmaJaxError, match=r"Prompt 1: .*non-finite"):
        broken.generate([good[0], [0]], **options)


def test_threads_stream_their_own_text_and_keep_their_own_stop_strings(demo):
    asks = [("one two three", "ve si"), ("five six seven", "ten"), ("one, two,", ())]

    def read(prompt, stop):
        request = engine.submit(prompt, stop=stop, max_new_tokens=8)
        return "".join(request), request.result().text

    with gj.Engine(demo) as engine, ThreadPoolExecutor(3) as threads:
        found = list(threads.map(read, *zip(*asks, strict=True)))
    assert found == [
        (text, text) for text in (" four fi", " eight nine ", " three, four, five, six,")
    ]


def test_samples_beams_and_drafts_run_beside_plain_requests(demo):
    kinds = [{}, {"num_return": 2, "top_k": 9, "seed": 0}, {"num_beams": 2}, {"draft": "prompt"}]
    prompt = "one two three four one two three"

    def tokens(result):
        return [out.tokens for out in result] if isinstance(result, list) else result.tokens

    with gj.Engine(demo, batch_size=4) as engine:
        requests = [engine.submit(prompt, max_new_tokens=9, **kind) for kind in kinds]
        for kind, request in zip(kinds, requests, strict=True):
            alone = demo.generate(prompt, max_new_tokens=9, **kind)
            assert tokens(request.result()) == tokens(alone)
        with pytest.raises(gj.GemmaJaxError, match="Only one sequence"):
            iter(requests[1])


def test_cancelling_frees_the_row_and_closing_ends_all_that_is_left(demo):
    endless = {"max_new_tokens": 4000, "ignore_eos": True}
    with gj.Engine(demo, batch_size=1) as engine:
        first, waiting = (engine.submit("one two three", **endless) for _ in range(2))
        short = engine.submit("five six seven", max_new_tokens=1)
        with pytest.raises(TimeoutError):
            short.result(timeout=0)
        pieces = iter(first)
        assert next(pieces) == " four"
        waiting.cancel()
        first.cancel()
        assert short.result().text == " eight"
        assert len(list(pieces)) < engine.stats()["new_tokens"] < 4000
        left = engine.submit("one", **endless)
    for request, cause in ((first, "cancelled"), (waiting, "cancelled"), (left, "closed")):
        with pytest.raises(gj.GemmaJaxError, match=cause):
            request.result(timeout=0)
    with pytest.raises(gj.GemmaJaxError, match="closed"):
        engine.submit("one")
    assert "gemma-jax engine" not in [thread.name for thread in threading.enumerate()]


def test_if_the_engine_dies_its_requests_fail_and_none_hangs(demo):
    wrong = dataclasses.replace(demo, params=dataclasses.replace(demo.params, embedding=None))
    with gj.Engine(wrong) as engine, pytest.raises(gj.GemmaJaxError, match="engine failed"):
        list(engine.submit("one"))


def test_what_cannot_fit_is_refused_with_what_would_and_harms_no_other(demo, monkeypatch):
    with pytest.raises(gj.GemmaJaxError, match=r"Pass batch_size=\d+ or fewer"):
        demo.generate(["one", "two"], batch_size=10**9)
    row = gj.init_cache(demo.config, 1, 512).nbytes
    monkeypatch.setattr(loaded, "spare_memory", lambda params: 7 * row)
    with pytest.raises(gj.GemmaJaxError, match="Pass batch_size=2 or fewer"):
        gj.Engine(demo, batch_size=3)
    gj.Engine(demo, batch_size=2).close()
    monkeypatch.setattr(loaded, "spare_memory", lambda params: 4 * row)
    with gj.Engine(demo) as engine:
        good = engine.submit("one two three", max_new_tokens=1)
        with pytest.raises(gj.GemmaJaxError, match="Shorten the prompt"):
            engine.submit("one", max_new_tokens=4000)
        with pytest.raises(gj.GemmaJaxError, match="context of 4,096"):
            engine.submit("one", max_new_tokens=5000)
        assert good.result().text == " four"


def test_work_stops_at_the_ending_token():
    theirs, ours = tiny.pair("gemma2")
    ids = tiny.random_ids(9, seed=1)
    expected = tiny.reference_greedy(theirs, ids, 3)
    ending = dataclasses.replace(ours, stop_ids=(expected[2],))
    out, stats = counted(ending, ids, max_new_tokens=240)
    assert (out.tokens, out.finish_reason) == (expected, "stop")
    assert (stats["row_steps"], stats["prefill_tokens"], out.prompt_tokens) == (3, 8, 9)
