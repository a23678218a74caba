import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.orbax import arrays as orbax_arrays
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import producers, tiny
from tests.producers import assert_matches, google_tree, values


def save(tree, folder, chunk=None, **options):
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk), tree)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, save_args=chunks))
    return folder


def nested(flat):
    tree = {}
    for path, leaves in flat.items():
        *parents, last = path.split("/")[1:]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaves["w"] if "/mlp/" in path else leaves
    return tree


def test_a_flat_release_loads_with_the_tokenizer_beside_it(reference, base, tmp_path):
    save(google_tree(reference, gating_transposed=False), tmp_path / "gemma2-2b")
    producers.add_demo_tokenizer(tmp_path)
    assert_matches(reference, tmp_path / "gemma2-2b", config=base)
    assert open_checkpoint(tmp_path, config=base).stop_ids == (1, 6)
    with pytest.raises(gj.GemmaJaxError, match="width is 64, not 2304"):
        gj.load(tmp_path, config="gemma2-2b")


def test_fused_heads_in_bfloat16_load(tmp_path):
    model = tiny.reference("gemma", num_key_value_heads=8)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    tree = jax.tree.map(lambda x: x.astype(jnp.bfloat16), google_tree(model, False))
    config = producers.saved(model, tmp_path / "hf")
    assert_matches(model, save(tree, tmp_path / "7b", use_ocdbt=False), config=config)


def test_a_nested_training_run_loads_without_its_optimiser_and_vision_tower(tmp_path):
    model, ours = tiny.pair("gemma3")
    params = nested(google_tree(model))
    params["vision_encoder"] = {"siglip": {"kernel": np.ones(3)}}
    params["embedder"]["mm_input_projection"] = {"w": np.ones(3)}
    state = {"params": params, "step": np.array(7), "opt_state": {"mu": params["embedder"]}}
    save(state, tmp_path / "default", use_zarr3=True)
    assert_matches(model, tmp_path, config=ours.config)


def test_stacked_layers_in_large_chunks_are_put_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_arrays, "BLOCK_VALUES", 100)
    model = tiny.reference(num_hidden_layers=4)
    flat, hf = google_tree(model), producers.saved(model, tmp_path / "hf")
    for path in [path for path in flat if re.search("layer_[01]/", path)]:
        kind = int(path.split("/")[1][-1])
        layers = flat.pop(path), flat.pop(path.replace(f"layer_{kind}", f"layer_{kind + 2}"))
        stacked = path.replace("layer_", "stacked_layers/attention_type_")
        flat[stacked] = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)
    np.testing.assert_equal(values(save(flat, tmp_path / "stacked", 8192), config=hf), values(hf))


def test_unknown_and_missing_arrays_are_refused(reference, base, tmp_path):
    tree = google_tree(reference)
    unknown = {"transformer/layer_0/attn/q_einsum/quantized": {"a": np.ones(3)}}
    with pytest.raises(gj.GemmaJaxError, match=r"no place for.*quantized"):
        gj.load(save(tree | unknown, tmp_path / "unknown"), config=base)
    save(tree, tmp_path / "cut")
    max((tmp_path / "cut").glob("*/d/*"), key=lambda file: file.stat().st_size).unlink()
    with pytest.raises(gj.GemmaJaxError, match="incomplete or damaged"):
        gj.load(tmp_path / "cut", config=base)
