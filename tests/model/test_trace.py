"""`trace`, against torch hooks on transformers."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax.model.edits import stage
from gemma_jax.model.hooks import SiteShape, sites_named
from tests import tiny
from tests.hooks import hooked
from tests.spies import compilations

IDS = tiny.random_ids(21)
SITE = "layers.0.output"
VECTOR = np.random.default_rng(0).normal(size=64).astype(np.float32)


def trace(*args, tokens=(IDS,), model=None, **options):
    model = model or tiny.pair()[1]
    return gj.trace(model.config, model.params, np.array(tokens), *args, **options)


def add_at(position, vector=VECTOR):
    return lambda x, positions: x + (positions == position)[..., None] * vector


def uneven(strength):
    """For any site. No norm, cap or product commutes with it, and it keeps a weight of 0."""
    return lambda x, positions: x * (1 + strength * np.sin(np.arange(x.shape[-1])))


def structure(edit):
    return stage(SITE, edit, SiteShape((2, 3, 64), (2, 3))).structure


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma4"])
def test_every_site_equals_a_torch_hook_read_and_edited(family):
    theirs, ours = tiny.pair(family)
    sites = list(hooked(theirs, IDS))
    for strength in (0.0, 0.2):
        expected = hooked(theirs, IDS, dict.fromkeys(sites, uneven(strength)))
        logits, _, found = trace("*", {"*": uneven(strength)}, model=ours)
        assert list(found) == sites
        assert [
            site for site in sites if tiny.logit_error(found[site], expected[site]) > 1e-4
        ] == []
        tiny.assert_same_logits(logits, expected["logits"])


def test_a_blocks_two_outputs_sum_with_its_input_to_its_own():
    found = trace("*", {"*": uneven(0.0)})[2]
    added = found["layers.1.attention.output"] + found["layers.1.mlp.output"]
    np.testing.assert_allclose(found[SITE] + added, found["layers.1.output"], atol=1e-5)


def test_with_a_cache_and_padding_edits_and_weights_go_by_true_position():
    theirs, ours = tiny.pair()
    ids, weights = tiny.random_ids(60), "layers.0.attention.weights"
    edits = {"embedding": add_at(41), weights: uneven(0.2)}
    expected = hooked(theirs, ids, edits)
    cache, mask = gj.init_cache(ours.config, 1, 64), np.arange(32) >= 2
    for done in (0, 30):  # The ring has 24 slots.
        part, chunk = slice(done, done + 30), [0, 0, *ids[done : done + 30]]
        logits, cache, found = trace(weights, edits, tokens=[chunk], mask=mask, cache=cache)
        tiny.assert_same_logits(logits[:, 2:], expected["logits"][:, part])
        assert found[weights].shape == (1, 8, 32, 64)
        tiny.assert_same_logits(found[weights][:, :, 2:, :60], expected[weights][:, :, part])


def test_padding_has_a_negative_position_and_its_nan_reaches_no_token():
    edits = {
        "embedding": lambda x, positions: x / (positions[..., None] + 1),
        "final_norm": add_at(20),
        "logits": lambda x, positions: x + positions[..., None],
    }
    mask = np.arange(24) < 21
    logits = trace((), edits, tokens=[[*IDS, 0, 0, 0]], mask=mask, last_only=True)[0]
    tiny.assert_same_logits(logits, hooked(tiny.pair()[0], IDS, edits)["logits"][:, -1:])


def test_jit_vmap_and_grad_give_torchs_gradient_for_a_vector():
    def answer(vector):
        return trace((), {SITE: add_at(18, vector)}, last_only=True)[0][0, 0, 7]

    vectors = np.stack([VECTOR, -2 * VECTOR])
    gradients = jax.jit(jax.vmap(jax.grad(answer)))(vectors)
    theirs = tiny.pair()[0]
    for vector, gradient in zip(vectors, gradients, strict=True):
        leaf = torch.tensor(vector, requires_grad=True)
        added = (torch.arange(21) == 18)[:, None] * leaf
        with theirs.model.layers[0].register_forward_hook(lambda _, __, x, added=added: x + added):
            logit = theirs(torch.tensor([IDS])).logits[0, -1, 7]
        tiny.assert_same_logits(gradient, torch.autograd.grad(logit, leaf)[0].numpy())


def test_a_mesh_with_quantised_weights_equals_hooks_on_the_rounded_weights(tmp_path):
    theirs = tiny.reference()
    for weight in theirs.parameters():  # On int8's grid, so that quantising loses nothing.
        if weight.ndim == 2:
            step = weight.data.abs().amax(1, keepdim=True) / 127
            weight.data = (weight.data / step).round() * step
    theirs.save_pretrained(tmp_path)
    ours = gj.load(tmp_path, dtype="float32", quantize="int8", mesh="data=2,model=2")
    on_the_mesh = jax.device_put(VECTOR, ours.params.final_norm.sharding)
    others = {"layers.1.attention.weights": uneven(0.2), "layers.1.mlp.hidden": uneven(0.2)}
    found = trace("*", others | {SITE: add_at(3, on_the_mesh)}, model=ours, tokens=[IDS] * 2)[2]
    for site, expected in hooked(theirs, IDS, others | {SITE: add_at(3)}).items():
        tiny.assert_same_logits(found[site][1:], expected)


def test_a_pass_from_any_layer_equals_a_patch_there_and_compiles_once():
    theirs, other = tiny.pair()[0], hooked(tiny.pair()[0], IDS[::-1])
    trace(start=(0, other["embedding"]))
    with compilations() as compiled:
        for layer, site in enumerate(["embedding", SITE, "layers.1.output"]):
            stream = other[site] + VECTOR
            expected = hooked(theirs, IDS, {site: lambda x, positions, stream=stream: stream})
            tiny.assert_same_logits(trace(start=(layer, stream))[0], expected["logits"])
    assert compiled == []


def test_with_no_taps_the_program_is_that_of_forward():
    model = tiny.pair()[1]

    def text(function):
        jitted = jax.jit(lambda params, tokens: function(model.config, params, tokens)[0])
        return jitted.lower(model.params, np.array([IDS])).as_text()

    assert text(gj.trace) == text(gj.forward)


def test_a_sweep_compiles_once_however_its_strengths_are_given():
    def steer(x, positions, strength, vector):
        return x + strength * vector

    vector = jnp.asarray(VECTOR)
    strengths = [1, 2.5, np.float32(3), np.float64(-1), jnp.asarray(4.0), jnp.float32(0.5)]
    edits = [functools.partial(steer, strength=s, vector=vector) for s in strengths]
    trace((), {SITE: edits[-2]})
    with compilations() as compiled:
        results = [trace((), {SITE: edit})[0] for edit in edits]
    assert compiled == []
    for strength, logits in zip(strengths, results, strict=True):
        edit = functools.partial(steer, strength=float(strength), vector=VECTOR)
        tiny.assert_same_logits(logits, hooked(tiny.pair()[0], IDS, {SITE: edit})["logits"])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda x, p: x + n * VECTOR,
        lambda n: add_at(n, jnp.asarray(VECTOR * n)),
        lambda n: lambda x, p: jnp.where(p[..., None] > n, jax.nn.relu(x - n), 0.5 * n),
        lambda n: lambda x, p: np.full(x.shape, n),
    ],
)
def test_edits_that_differ_only_in_numbers_share_a_structure(make):
    assert structure(make(1)) == structure(make(2))


def with_slope(slope):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda primals, tangents: (jnp.round(primals[0]), slope * tangents[0]))
    return lambda x, p: rounded(x)


def with_backward(slope):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, back: (slope * back,))
    return lambda x, p: same(x)


def jitted(vector):
    return jax.jit(lambda x, p: x + vector)


def calling(function):
    return lambda x, p: (jax.debug.callback(function, x), x)[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda x, p: x - x * x if n == 1 else x * x - x,
        lambda n: lambda x, p: x**n * x,
        lambda n: lambda x, p: jnp.flip(x, n),
        lambda n: lambda x, p: x if n == 1 else jax.lax.stop_gradient(x),
        lambda n: lambda x, p: jax.lax.cond(p[0, 0] > 0, lambda: x * (1 + n * 1e-7), lambda: x),
        lambda n: jitted(VECTOR * n),
        lambda n: jitted(jnp.asarray(VECTOR * n)),
        lambda n: calling(lambda x: print(n)),
        with_slope,
        with_backward,
    ],
)
def test_edits_that_differ_in_more_never_share_a_structure(make):
    assert structure(make(1)) != structure(make(2))


def test_edits_from_a_loop_that_binds_late_get_a_warning():
    config = tiny.pair()[1].config
    late = {f"layers.{n}.output": lambda x, p: x + n for n in (0, 1)}  # noqa: B023
    with pytest.warns(UserWarning, match="both see only the last value of n"):
        tiny.pair()[1].with_edits(late)
    with warnings.catch_warnings(action="error"):
        sites = sites_named(config, "layers.*.output")
        tiny.pair()[1].with_edits({site: lambda x, p, n=n: x + n for n, site in enumerate(sites)})
        tiny.pair()[1].with_edits({site: add_at(n) for n, site in enumerate(sites)})
        tiny.pair()[1].with_edits({site: lambda x, p: jnp.zeros_like(x) for site in sites})


def test_a_wildcard_stands_for_one_part_or_at_the_end_for_the_rest():
    config = tiny.pair()[1].config
    assert sites_named(config, "layers.*.output") == [SITE, "layers.1.output"]
    assert sites_named(config, "layers.[1].mlp.*") == ["layers.1.mlp.hidden", "layers.1.mlp.output"]
    assert len(sites_named(config, "layers.0.*")) == 6


def assign(x, positions):
    x[:, 0] = 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": "layers.2.output"}, r"no site 'layers.2.output'.*mlp.hidden.*from 0 to 1"),
        ({"read": ["layer.0.output"]}, "Did you mean 'layers.0.output'"),
        ({"read": [3]}, "no site 3"),
        ({"edit": {SITE: VECTOR}}, "must map sites to functions"),
        ({"edit": {SITE: lambda x: x}}, r"must take \(x, positions\)"),
        ({"edit": {SITE: lambda x, p: x[:, 1:]}}, r"not shape \[1, 20, 64\].*\[1, 21, 64\]"),
        ({"edit": {SITE: lambda x, p: None}}, "layers.0.output must return an array.*not NoneType"),
        ({"edit": {SITE: lambda x, p: x + VECTOR[1:]}}, r"x has shape \[1, 21, 64\].*63"),
        ({"edit": {SITE: lambda x, p: np.tanh(x)}}, "jax.numpy in place of NumPy"),
        ({"edit": {SITE: lambda x, p: x if p[0, 0] else -x}}, "jnp.where in place of `if`"),
        ({"edit": {SITE: lambda x, p: x[p == 3]}}, "or a boolean index"),
        ({"edit": {SITE: assign}}, r"layers.0.output failed.*\.at\["),
        ({"start": 1}, r"\(n, stream\)"),
        ({"start": (3, np.zeros((1, 21, 64)))}, "at most 2"),
        ({"start": (1, np.zeros((21, 64)))}, r"must have shape \[1, 21, 64\]"),
        ({"start": (1, np.zeros((1, 21, 64))), "read": SITE}, "never reaches layers.0.output"),
    ],
)
def test_a_mistake_gets_a_message_that_says_what_is_valid(options, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        trace(**options)


def test_no_layer_is_skipped_whose_keys_are_needed():
    start = 1, np.zeros((1, 21, 64))
    with pytest.raises(gj.GemmaJaxError, match="a cache needs more"):
        trace(start=start, cache=gj.init_cache(tiny.pair()[1].config, 1, 64))
    with pytest.raises(gj.GemmaJaxError, match="this model needs more"):
        trace(start=start, model=tiny.pair("gemma4")[1])
