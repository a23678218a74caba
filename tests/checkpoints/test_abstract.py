import jax
import pytest

from gemma_jax.api.load import placed_model
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.devices.placement import place
from tests import tiny
from tests.producers import gptq_folder, gptq_state


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_abstract_weights_are_like_the_loaded_ones_even_with_a_files_own_codes(quantize, tmp_path):
    model = tiny.reference()
    state = gptq_state(model, group=16, version=2, symmetric=False, shuffled=True)
    settings = {"group_size": 16, "checkpoint_format": "gptq_v2", "sym": False, "desc_act": True}
    checkpoint = open_checkpoint(gptq_folder(model, tmp_path, state, **settings))
    plan, target = place(checkpoint, "bfloat16", quantize, None, "data=1,model=2", "auto")

    def described(abstract):
        params = placed_model(checkpoint, plan, target, abstract).params
        leaves, tree = jax.tree.flatten(params)
        return tree, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves]

    assert described(abstract=True) == described(abstract=False)
