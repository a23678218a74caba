"""An edited model in the engine, against whole passes of transformers with torch hooks."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import gemma_jax as gj
from gemma_jax.checkpoints.sources import DEMO
from tests import hooks, tiny
from tests.spies import compilations

SITE = "layers.0.output"
VECTOR = np.random.default_rng(0).normal(0, 3, 64).astype(np.float32)
PROMPT = tiny.random_ids(40)  # The window is 8, and a ring has 24 slots.
OPTIONS = {"max_new_tokens": 8, "ignore_eos": True}


def add(strength=1.0, first=1, last=1000):
    def edit(x, positions):
        return x + ((positions >= first) & (positions <= last))[..., None] * (strength * VECTOR)

    return edit


def assert_equals_hooks(out, prompt, edits, theirs=None):
    tokens, logprobs = hooks.greedy(theirs or tiny.pair()[0], prompt, 8, edits)
    assert out.tokens == tokens
    np.testing.assert_allclose(out.logprobs, logprobs, atol=2e-3)  # 1e-4 of the largest logit.


def test_a_sweep_over_strengths_and_positions_equals_hooks_and_compiles_once():
    model = tiny.pair()[1]
    seen = {tuple(model.with_edits({SITE: add(0.0)}).generate(PROMPT, **OPTIONS).logprobs)}
    with compilations() as compiled:
        # All but the first token; one inside the prompt; its last; and the third new one.
        for edit in (add(0.5), add(2, 31, 31), add(np.float32(-1), 39, 39), add(1.0, 42, 42)):
            out = model.with_edits({SITE: edit}).generate(PROMPT, **OPTIONS)
            assert_equals_hooks(out, PROMPT, {SITE: edit})
            assert out.cached_tokens == 0
            seen.add(tuple(out.logprobs))
    assert compiled == []
    assert len(seen) == 5


def test_an_edit_of_one_token_fires_once_in_rows_that_are_packed_and_share_a_prefix():
    edits = {SITE: add(1.0, 35, 35)}
    prompts = [PROMPT, [*PROMPT[:37], 5, 6], tiny.random_ids(33, seed=1), tiny.random_ids(4)]
    outs = tiny.pair()[1].with_edits(edits).generate(prompts, **OPTIONS)
    assert any(out.cached_tokens > 35 for out in outs)
    for prompt, out in zip(prompts, outs, strict=True):
        assert_equals_hooks(out, prompt, edits)


def test_scores_drafts_and_beams_have_the_edits():
    theirs, edits = tiny.pair()[0], {SITE: add()}
    steered = tiny.pair()[1].with_edits(edits)
    tokens, logprobs = hooks.greedy(theirs, PROMPT, 8, edits)
    assert steered.score(PROMPT, tokens).logprob == pytest.approx(sum(logprobs), abs=2e-3)
    assert_equals_hooks(steered.generate(PROMPT, draft=steered, **OPTIONS), PROMPT, edits)

    def hook(module, inputs, x):
        return torch.tensor(add()(x.numpy(), np.arange(x.shape[1])[None]))

    with theirs.model.layers[0].register_forward_hook(hook):
        search = {"num_beams": 2, "max_new_tokens": 8, "eos_token_id": None, "use_cache": False}
        expected = theirs.generate(torch.tensor([PROMPT]), **search)[0, 40:].tolist()
    assert steered.generate(PROMPT, num_beams=2, **OPTIONS).tokens == expected


def test_every_site_can_be_edited_on_a_mesh_and_minus_infinity_bans_a_token(tmp_path):
    theirs = tiny.pair()[0]
    theirs.save_pretrained(tmp_path)
    model = gj.load(tmp_path, mesh="data=2,model=2")

    def uneven(x, positions):
        return x * (1 + 0.2 * np.sin(np.arange(x.shape[-1])))

    edits = dict.fromkeys(hooks.hooked(theirs, PROMPT), uneven)
    ban = np.where(np.arange(tiny.VOCAB) % 2, -np.inf, 0).astype(np.float32)
    placed = jax.device_put(ban, model.params.final_norm.sharding)
    steered = model.with_edits({"*": uneven}).with_edits({"logits": lambda x, p: x + placed})
    edits["logits"] = lambda x, p: uneven(x, p) + ban
    assert_equals_hooks(steered.generate(PROMPT, **OPTIONS), PROMPT, edits)


def test_edited_attention_never_reaches_what_an_earlier_request_left():
    flat = tiny.pair()[1].with_edits({"layers.1.attention.weights": lambda x, p: x + 0.1})
    with gj.Engine(flat, batch_size=1) as engine:
        first, _, again = (
            engine.submit(prompt, **OPTIONS).result() for prompt in ([3, 4], PROMPT, [3, 4])
        )
    assert again.logprobs == first.logprobs


def test_edits_hold_under_an_adapter_of_the_model_or_of_a_request(tmp_path):
    torch.manual_seed(0)
    recipe = peft.LoraConfig(init_lora_weights=False, r=2, target_modules=["v_proj"])
    tuned = peft.get_peft_model(copy.deepcopy(tiny.pair()[0]), recipe)
    tuned.save_pretrained(tmp_path)
    theirs, edits = tuned.merge_and_unload(), {SITE: add()}
    steered = tiny.pair()[1].with_edits(edits)
    assert steered.with_adapter(tmp_path).edits == steered.edits
    with gj.Engine(steered, batch_size=1, adapters={"tuned": tmp_path}) as engine:
        out = engine.submit(PROMPT, adapter="tuned", **OPTIONS).result()
    assert_equals_hooks(out, PROMPT, edits, theirs)


def test_a_stream_and_each_turn_of_a_chat_have_the_edits():
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(DEMO, attn_implementation="eager")
    demo, edits = gj.load("demo"), {SITE: add(0.5)}
    steered = demo.with_edits(edits)
    chat = steered.chat()
    for text in ("Count to nine.", "What comes after two?"):
        ids = demo.encode([*chat.messages, {"role": "user", "content": text}])
        out = chat.send(text, **OPTIONS)
        assert_equals_hooks(out, list(ids), edits, theirs)
        assert "".join(steered.stream(ids, **OPTIONS)) == out.text
    assert out.cached_tokens > 0
    assert out.tokens != hooks.greedy(theirs, list(ids), 8, {})[0]


def test_a_value_that_has_changed_since_with_edits_is_refused():
    model, vector, held = tiny.pair()[1], VECTOR.copy(), [jnp.asarray(VECTOR)]
    late = [model.with_edits({SITE: lambda x, p: x * n}) for n in (1, 2)]  # noqa: B023
    written_over = model.with_edits({SITE: lambda x, p: x + vector})
    replaced = model.with_edits({SITE: lambda x, p: x + held[0]})
    for unchanged in (late[1], written_over, replaced):
        unchanged.check(PROMPT, **OPTIONS)
    vector[3], held[0] = 0, jnp.asarray(vector * 2)
    for changed in (late[0], written_over, replaced):
        with pytest.raises(gj.GemmaJaxError, match=r"has changed since with_edits.*bind it"):
            changed.generate(PROMPT, **OPTIONS)


def test_an_edit_with_a_callback_or_a_key_does_not_count_as_changed():
    key = jax.random.key(0)

    def edit(x, positions):
        jax.debug.callback(lambda x: None, x)
        return jax.nn.relu(x) + jax.random.normal(key, x.shape) + jnp.asarray(VECTOR)

    assert tiny.pair()[1].with_edits({SITE: edit}).check(PROMPT, **OPTIONS) is None


def test_an_edit_that_suits_only_one_shape_is_refused_at_once():
    patch = np.zeros((1, 40, 64))
    with pytest.raises(gj.GemmaJaxError, match="batch and time differ from call to call"):
        tiny.pair()[1].with_edits({SITE: lambda x, p: patch})


def test_what_would_lose_the_edits_is_refused(tmp_path):
    model = tiny.pair()[1]
    steered = model.with_edits({"layers.1.output": add()})
    assert "edited at 1 site" in repr(steered)
    assert not model.edits
    with pytest.raises(gj.GemmaJaxError, match="with edits can't be saved"):
        steered.save(tmp_path / "out")
    with pytest.raises(gj.GemmaJaxError, match="with edits can't be fine-tuned"):
        gj.finetune(steered, [{"text": "one"}], output=tmp_path / "out")
    with pytest.raises(gj.GemmaJaxError, match="with edits can't be verified"):
        gj.verify(model, steered)
    config = dataclasses.replace(model.config, layer_kinds=model.config.layer_kinds[:1])
    params = dataclasses.replace(model.params, layers=model.params.layers[:1])
    with pytest.raises(gj.GemmaJaxError, match=r"layers\.1\.output, which its new config lacks"):
        steered.replace(config=config, params=params).generate(PROMPT, **OPTIONS)
