import numpy as np
import pytest
import torch

import gemma_jax as gj
from gemma_jax import convert
from tests import tiny
from tests.producers import assert_matches, gptq_folder, gptq_state, values

GPTQMODEL = {"sym": False, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
LAYOUTS = {  # How it is packed, and what its config says.
    "plain": ({}, {"bits": 4, "group_size": 32}),
    "version 2": ({"version": 2}, {"checkpoint_format": "gptq_v2"}),
    "8 bits": ({"bits": 8}, {"bits": 8}),
    "one group": ({"group": -1}, {"group_size": -1}),
    "short last group": ({"group": 64}, {"group_size": 64}),
    "shuffled": ({"shuffled": True}, {"desc_act": True}),
    "asymmetric": ({"symmetric": False, "shuffled": True, "group": 64}, GPTQMODEL),
    "asymmetric 8 bits": ({"symmetric": False, "bits": 8}, GPTQMODEL),
    "asymmetric version 2": ({"symmetric": False, "version": 2}, {"format": "gptq_v2"}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_equals_its_dense_reference(layout, tmp_path):
    model, (packing, settings) = tiny.reference(), LAYOUTS[layout]
    assert_matches(model, gptq_folder(model, tmp_path, gptq_state(model, **packing), **settings))


def test_zeros_of_7_in_version_1_and_8_in_version_2_are_equal_and_mislabels_are_flagged(tmp_path):
    model, key = tiny.reference(), "model.layers.0.mlp.up_proj.qzeros"
    states = [gptq_state(tiny.reference(), version=version) for version in (1, 2)]
    assert [set(s[key].numpy().view(np.uint32).flat) for s in states] == [
        {0x77777777},
        {0x88888888},
    ]
    first = values(gptq_folder(model, tmp_path, states[0], checkpoint_format="gptq"))
    second = values(gptq_folder(model, tmp_path, states[1], checkpoint_format="gptq_v2"))
    np.testing.assert_equal(first, second)
    for state, label in zip(states, ("gptq_v2", "gptq"), strict=True):
        with pytest.raises(gj.GemmaJaxError, match=f"labelled {label},.*checkpoint_format"):
            gj.load(gptq_folder(model, tmp_path, state, checkpoint_format=label, sym=True))


@pytest.mark.parametrize(("group", "settings"), [(64, '{"groupsize": 64}'), (16, "{}")])
def test_an_old_model_pt_with_zero_biases_and_no_g_idx_loads(group, settings, tmp_path):
    model = tiny.reference()
    state = gptq_state(model, group=group)
    for key in [key for key in state if key.endswith("g_idx")]:
        del state[key]
        state[key.replace("g_idx", "bias")] = state[key.replace("g_idx", "scales")][0] * 0
    model.config.save_pretrained(tmp_path)
    (tmp_path / "quant_config.json").write_text(settings)
    torch.save(state, tmp_path / "model.pt")
    assert_matches(model, tmp_path)
    state["model.layers.0.mlp.up_proj.bias"] += 1
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(gj.GemmaJaxError, match=r"up_proj\.bias"):
        gj.load(tmp_path)


def test_zero_points_that_an_old_writer_overwrote_are_refused(tmp_path):
    model = tiny.reference()
    state = gptq_state(model)
    words = state["model.layers.0.mlp.up_proj.qzeros"]
    words[0, 0] |= -1 << 28  # A zero point of 0 in a word's last field harms no other.
    gj.load(gptq_folder(model, tmp_path, state, sym=False))
    words[0, 1] |= -1 << 12
    with pytest.raises(gj.GemmaJaxError, match=r"up_proj\.qzeros.*zero points of 0"):
        gj.load(gptq_folder(model, tmp_path, state, sym=False))


@pytest.mark.parametrize(
    ("packing", "settings", "named"),
    [({"bits": 2}, {"bits": 2}, "2 bits"), ({}, {"is_marlin_format": True}, "marlin")],
)
def test_other_layouts_are_refused(packing, settings, named, tmp_path):
    model = tiny.reference()
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(gptq_folder(model, tmp_path, gptq_state(model, **packing), **settings))


@pytest.mark.parametrize("layout", ["plain", "asymmetric"])
def test_int4_keeps_the_codes_at_load_and_through_our_format(layout, tmp_path):
    model, (packing, settings) = tiny.reference(num_hidden_layers=1), LAYOUTS[layout]
    source = gptq_folder(model, tmp_path / "gptq", gptq_state(model, **packing), **settings)
    convert(source, tmp_path / "converted", quantize="int4")
    loaded = gj.load(source, quantize="int4", dtype="float32")
    loaded.save(tmp_path / "saved")
    expected = model.model.layers[0].mlp.down_proj.weight.data
    for ours in (loaded, gj.load(tmp_path / "converted"), gj.load(tmp_path / "saved")):
        down = ours.params.layers[0].mlp.down
        assert down.codes.nbytes == expected.numel() // 2
        np.testing.assert_array_equal(down.dense(), expected)
    model.model.embed_tokens.weight.data = torch.tensor(np.asarray(loaded.params.embedding.dense()))
    assert_matches(model, loaded)
