import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax.config import Rope
from gemma_jax.model.params import build_params, named_tensors
from tests import tiny

IDS = tiny.random_ids(40)


def logits(model, ids=IDS, **options):
    return np.asarray(gj.forward(model.config, model.params, [ids], **options)[0][0])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_equal_the_reference(family):
    theirs, ours = tiny.pair(family)
    tiny.assert_same_logits(logits(ours), tiny.reference_logits(theirs, IDS))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attention_cap": None}),
        ("gemma2", {"logit_cap": None}),
        ("gemma2", {"layer_kinds": ("global", "global")}),
        ("gemma2", {"window": tiny.WINDOW + 1}),
        ("gemma2", {"query_scalar": 16}),
        ("gemma2", {"scale_embedding": False}),
        ("gemma3", {"global_rope": Rope(1e6)}),
        ("gemma3", {"local_rope": Rope(1e4, 8.0)}),
        ("llama", {"global_rope": Rope(5e4)}),
    ],
    ids=str,
)
def test_the_comparison_fails_with_a_feature_switched_off(family, change):
    theirs, ours = tiny.pair(family)
    broken = ours.replace(config=dataclasses.replace(ours.config, **change))
    assert tiny.logit_error(logits(broken), tiny.reference_logits(theirs, IDS)) > 2e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_comparison_fails_without_the_weight_of_any_one_norm(family):
    theirs, ours = tiny.pair(family)
    expected, tensors = tiny.reference_logits(theirs, IDS), named_tensors(ours.params)
    norms = [name for name in tensors if name.endswith("norm")]
    assert len(norms) == sum("norm" in name for name, _ in theirs.named_parameters())
    for name in norms:
        changed = tensors | {name: jnp.full_like(tensors[name], 1 - ours.config.norm_offset)}
        params = build_params(ours.config, lambda spec, changed=changed: changed[spec.name])
        assert tiny.logit_error(logits(ours.replace(params=params)), expected) > 2e-3, name


def test_scores_above_both_caps_are_capped_in_prefill_and_decode():
    theirs, ours = tiny.pair("gemma2", attn_logit_softcapping=5.0, final_logit_softcapping=3.0)
    expected = tiny.reference_logits(theirs, IDS)
    assert 2.99 < np.abs(expected).max() <= 3
    cache = gj.init_cache(ours.config, 1, 64)
    first, cache = gj.forward(ours.config, ours.params, [IDS[:-1]], cache=cache)
    last = logits(ours, IDS[-1:], cache=cache)
    tiny.assert_same_logits(np.concatenate([first[0], last]), expected)


@pytest.mark.parametrize("stride", [1, 3])
def test_explicit_positions_equal_the_reference_and_the_cache_counts_on_from_them(stride):
    theirs, ours = tiny.pair("gemma2")
    positions = 100 + stride * np.arange(40)
    positions[-1] = positions[-2] + 1
    inputs = {"position_ids": torch.tensor(positions[None]), "attention_mask": torch.ones(1, 40)}
    expected = tiny.reference_logits(theirs, IDS, **inputs)
    tiny.assert_same_logits(logits(ours, positions=positions[None]), expected)
    cache = gj.init_cache(ours.config, 1, 40)
    _, cache = gj.forward(
        ours.config, ours.params, [IDS[:-1]], positions=positions[None, :-1], cache=cache
    )
    tiny.assert_same_logits(logits(ours, IDS[-1:], cache=cache), expected[-1:])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_are_as_if_alone_and_an_empty_row_is_finite(side):
    theirs, ours = tiny.pair("gemma2")
    for lengths in ([1, 5, 13, 0], [13, 0, 1, 5], [5, 13, 0, 1]):
        mask = np.arange(13) < np.array(lengths)[:, None]
        mask = mask[:, ::-1] if side == "left" else mask
        tokens = np.full(mask.shape, -100)
        tokens[mask] = IDS[:19]
        every, _ = gj.forward(ours.config, ours.params, tokens, mask=mask)
        last, _ = gj.forward(ours.config, ours.params, tokens, mask=mask, last_only=True)
        assert np.isfinite(every).all()
        for row in np.flatnonzero(lengths):
            expected = tiny.reference_logits(theirs, tokens[row, mask[row]].tolist())
            tiny.assert_same_logits(np.asarray(every)[row, mask[row]], expected)
            tiny.assert_same_logits(np.asarray(last)[row], expected[-1:])


def test_forward_works_under_jit_vmap_and_grad():
    theirs, ours = tiny.pair("gemma2")

    def loss(params, tokens):
        return (gj.forward(ours.config, params, tokens[None])[0] ** 2).mean()

    batched = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    gradients = batched(ours.params, np.array([IDS[::-1], IDS]))
    their_loss = (theirs(torch.tensor([IDS])).logits ** 2).mean()
    (expected,) = torch.autograd.grad(their_loss, theirs.model.layers[0].self_attn.k_proj.weight)
    tiny.assert_same_logits(gradients.layers[0].attention.key[1], expected.numpy())


def test_init_params_gives_a_model_whose_logits_are_float32():
    config = tiny.pair("llama")[1].config
    params = gj.init_params(config, jax.random.key(0), dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype(jnp.bfloat16)}
    out, cache = gj.forward(config, params, [IDS])
    assert (out.shape, out.dtype, cache) == ((1, 40, tiny.VOCAB), jnp.float32, None)
    assert 0.05 < out.std() < 1


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1, 256]], {}, "256 is outside"),
        ([[-1]], {}, "-1 is outside"),
        ([1, 2], {}, r"\[batch, time\]"),
        ([[1.0]], {}, "integers"),
        ([[1], [1, 2]], {}, "differ in length"),
        ([[1, 2]], {"mask": [[1, 1, 1]]}, "mask has shape"),
    ],
)
def test_bad_input_is_named(tokens, options, message):
    _, ours = tiny.pair("gemma2")
    with pytest.raises(gj.GemmaJaxError, match=message):
        gj.forward(ours.config, ours.params, tokens, **options)


def test_params_of_another_config_are_refused():
    with pytest.raises(gj.GemmaJaxError, match="query_norm is absent"):
        gj.forward(tiny.pair("gemma3")[1].config, tiny.pair("gemma2")[1].params, [IDS])
