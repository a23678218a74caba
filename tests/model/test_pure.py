"""`sample`, `token_logprobs` and packing, against transformers and under JAX's transformations."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy.special import log_softmax
from scipy.stats import chisquare

import gemma_jax as gj
from tests import tiny
from tests.spies import compilations

KEY = jax.random.key(0)
PROMPTS = [tiny.random_ids(12), tiny.random_ids(5, 1)]
NEW = 30  # Past the window and its spare slots.


def padded(rows):
    time = max(map(len, rows))
    tokens = np.array([[0] * (time - len(row)) + row for row in rows], np.int32)
    return tokens, np.array([[False] * (time - len(row)) + [True] * len(row) for row in rows])


TOKENS, MASK = padded(PROMPTS)


def greedy(model, steps=NEW, tokens=TOKENS, mask=MASK, **options):
    return gj.sample(model.config, model.params, tokens, KEY, steps, mask, temperature=0, **options)


@functools.cache
def reference_tokens(family="gemma2"):
    return [tiny.reference_greedy(tiny.reference(family), prompt, NEW) for prompt in PROMPTS]


def reference_logprobs(theirs, ids, temperature=1.0):
    logprobs = log_softmax(tiny.reference_logits(theirs, ids) / temperature, -1)
    return np.array([0, *logprobs[np.arange(len(ids) - 1), ids[1:]]])


@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_greedy_samples_equal_transformers_past_the_window(family):
    theirs, ours = tiny.pair(family)
    out = greedy(ours, stop_ids=[tiny.VOCAB])  # Never drawn. The next test shares this program.
    assert out.tokens.tolist() == reference_tokens(family)
    assert out.mask.all()
    for prompt, new, logprobs in zip(PROMPTS, out.tokens.tolist(), out.logprobs, strict=True):
        expected = reference_logprobs(theirs, prompt + new)[len(prompt) :]
        np.testing.assert_allclose(logprobs, expected, atol=3e-3)


def test_a_row_ends_with_its_stop_token_and_the_other_goes_on():
    first, second = reference_tokens()
    stop = next(token for token in first if token not in second)
    out = greedy(tiny.pair()[1], stop_ids=[stop])
    length = first.index(stop) + 1
    assert out.mask.sum(1).tolist() == [length, NEW]
    assert out.tokens.tolist() == [first[:length] + [0] * (NEW - length), second]
    assert not out.logprobs[0, length:].any()


@pytest.mark.parametrize("own_cache", [False, True])
def test_a_rollout_goes_on_from_its_cache(own_cache):
    _, ours = tiny.pair()
    first = greedy(ours, 3, cache=gj.init_cache(ours.config, 2, 41) if own_cache else None)
    rest = greedy(ours, NEW - 3, first.tokens[:, -1:], None, cache=first.cache)
    assert np.concatenate([first.tokens, rest.tokens], 1).tolist() == reference_tokens()
    if own_cache:
        with pytest.raises(gj.ContextLengthError, match="room for 41 tokens"):
            greedy(ours, 1, rest.tokens[:, -1:], None, cache=rest.cache)


def test_a_processor_carries_its_state_as_transformers_bans_repeats():
    def never_twice(logits, last_token, seen):
        seen = seen | jax.nn.one_hot(last_token, tiny.VOCAB, dtype=bool)
        return jnp.where(seen, -jnp.inf, logits), seen

    theirs, ours = tiny.pair()
    prompt = PROMPTS[0]
    seen = np.isin(np.arange(tiny.VOCAB), prompt)[None]
    out = greedy(ours, 8, [prompt], None, process_logits=never_twice, state=seen)
    options = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8, "eos_token_id": None}
    expected = theirs.generate(torch.tensor([prompt]), no_repeat_ngram_size=1, **options)
    assert out.tokens[0].tolist() == expected[0, len(prompt) :].tolist()
    assert out.state.sum() == len(set(prompt)) + 7


def test_traced_settings_give_transformers_distribution_and_compile_once():
    theirs, ours = tiny.pair()

    @jax.jit
    def first_tokens(keys, temperature, top_k, top_p):
        def one(key):
            settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
            return gj.sample(ours.config, ours.params, [[7]] * 2, key, 1, **settings).tokens

        return jax.vmap(one)(keys)

    keys = jax.random.split(KEY, 1000)
    drawn = np.asarray(first_tokens(keys, 6.0, 9, 0.9)).ravel()
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(6.0),
            transformers.TopKLogitsWarper(9),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    logits = torch.tensor(tiny.reference_logits(theirs, [7])).double()
    expected = warpers(None, logits).softmax(-1)[0].numpy()
    counts = np.bincount(drawn, minlength=tiny.VOCAB)
    assert (expected > 0).sum() > 2 and not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0] * len(drawn)).pvalue > 1e-3
    with compilations() as events:
        assert (np.asarray(first_tokens(keys, 0.0, 10**6, 1.0)) == expected.argmax()).all()
    assert events == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature must be between"),
        ({"top_k": 0.5}, "top_k must be a whole number"),
        ({"top_p": [0.5] * 3}, "one for each row"),
        ({"max_new_tokens": 10**6}, "exceeds this model's context"),
        ({"mask": np.zeros_like(MASK)}, "no real token"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    _, ours = tiny.pair()
    with pytest.raises(gj.GemmaJaxError, match=cause):
        gj.sample(ours.config, ours.params, TOKENS, KEY, **options)


TEXTS = [tiny.random_ids(150, 2), tiny.random_ids(40, 3), tiny.random_ids(90, 4)]
# 300 places, so two chunks of logits. There is padding before, between and after the texts.
PACKED = np.array([[0] * 5 + TEXTS[0] + TEXTS[1] + [0] * 5 + TEXTS[2] + [0] * 10])
SEGMENTS = np.array([[0] * 5 + [7] * 150 + [3] * 40 + [0] * 5 + [7] * 90 + [0] * 10])


@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_packed_logprobs_and_their_gradient_equal_transformers_on_each_text(family):
    theirs, ours = tiny.pair(family)

    def total(params):
        found = gj.token_logprobs(ours.config, params, PACKED, SEGMENTS > 0, SEGMENTS, 1.5)
        return found.sum(), found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(ours.params)
    expected = np.concatenate([reference_logprobs(theirs, ids, 1.5) for ids in TEXTS])
    np.testing.assert_allclose(found[SEGMENTS > 0], expected, atol=3e-3)
    assert not found[SEGMENTS == 0].any()

    def their_total(ids):
        logits = theirs(torch.tensor([ids]), use_cache=False).logits[0, :-1] / 1.5
        return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum()

    weight = theirs.model.layers[0].self_attn.k_proj.weight
    (expected,) = torch.autograd.grad(sum(map(their_total, TEXTS)), weight)
    scale = expected.abs().max().item()
    np.testing.assert_allclose(gradient.layers[0].attention.key, expected, atol=2e-3 * scale)


def test_forward_keeps_segments_apart_and_can_recompute():
    theirs, ours = tiny.pair()
    options = {"mask": SEGMENTS > 0, "segment_ids": SEGMENTS}
    logits, _ = gj.forward(ours.config, ours.params, PACKED, remat=True, **options)
    tiny.assert_same_logits(logits[0, 155:195], tiny.reference_logits(theirs, TEXTS[1]))

    def saved_values(remat):
        def logits_of(params):
            return gj.forward(ours.config, params, PACKED, remat=remat, **options)[0]

        saved = jax.eval_shape(lambda params: jax.vjp(logits_of, params)[1], ours.params)
        return sum(leaf.size for leaf in jax.tree.leaves(saved))

    assert saved_values(True) < saved_values(False) / 4
    with pytest.raises(gj.GemmaJaxError, match="one text a row"):
        gj.forward(
            ours.config, ours.params, PACKED, cache=gj.init_cache(ours.config, 1, 300), **options
        )


def demo(**options):
    """The config and weights of its first two layers, which are one of each kind."""
    model = gj.load("demo", **options)
    config = dataclasses.replace(model.config, layer_kinds=model.config.layer_kinds[:2])
    return config, dataclasses.replace(model.params, layers=model.params.layers[:2])


@functools.partial(jax.jit, static_argnums=0)
def everything(config, params, tokens, mask, cache):
    def no_repeat(logits, last_token, count):
        return logits - 100 * jax.nn.one_hot(last_token, config.vocab_size), count + 1

    def loss(params):
        return (gj.token_logprobs(config, params, tokens, mask) * mask).sum()

    def step(cache, _):
        logits, cache = gj.forward(config, params, tokens, mask=mask, cache=cache)
        return cache, logits[:, -1] * mask[:, -1:]

    out = gj.sample(config, params, tokens, KEY, 3, mask, 0, process_logits=no_repeat, state=0)
    logits = jax.lax.scan(step, cache, length=2)[1]
    return out.tokens * out.mask, out.state, logits, jax.grad(loss)(params).final_norm


@pytest.mark.parametrize("weights", ["load", "param_shardings"])
@pytest.mark.parametrize("is_set", [True, False])
def test_all_of_them_work_on_a_mesh_with_explicit_axes(weights, is_set):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    config, plain = demo()
    if weights == "load":
        _, params = demo(mesh=mesh)
    else:
        params = jax.device_put(plain, gj.param_shardings(config, plain, mesh))
    assert params.layers[0].mlp.up.addressable_shards[0].data.shape == (96, 64)
    tokens, mask = padded([gj.load("demo").encode(text) for text in ("one two", "three")])

    expected = everything(config, plain, tokens, mask, gj.init_cache(config, 2, 8))
    split = jax.device_put((tokens, mask), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        found = everything(config, params, *split, gj.init_cache(config, 2, 8, mesh=mesh))
        cache = gj.init_cache(config, 2, 8)
        logits, _ = gj.forward(config, params, tokens, mask=mask, cache=cache, last_only=True)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    np.testing.assert_allclose(logits[:, 0], expected[2][0], atol=1e-3)
