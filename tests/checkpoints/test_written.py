"""Files that each format's own library wrote, against what that library says they hold."""

from pathlib import Path

import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from gemma_jax.checkpoints.tensor import dense
from gemma_jax.checkpoints.tensor_names import hf_module
from tests import tiny

WRITTEN = Path(__file__).parent / "written"
SHAPE = {
    "vocab_size": 32,
    "width": 24,
    "mlp_width": 40,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 8,
    "query_scalar": 8,
    "window": 8,
    "layer_kinds": ["local", "global"],
}


@pytest.mark.filterwarnings("error::UserWarning")
def test_gptqmodels_file_holds_the_weights_that_it_says():
    checkpoint = open_checkpoint(WRITTEN / "gptq")
    expected = np.load(WRITTEN / "gptq" / "weights.npz")
    ours = {hf_module(checkpoint.config, n): t for n, t in checkpoint.tensors.items() if t.bits}
    assert len(ours) == len(expected) == 7
    for name, tensor in ours.items():
        for values in (tensor.whole(), dense(tensor.codes(slice(0, tensor.shape[0])))):
            np.testing.assert_array_equal(values.astype(np.float16), expected[name])  # Its dtype.


@pytest.mark.parametrize("preset", ["gemma2-2b", "gemma3-4b"])
def test_the_gemma_packages_checkpoint_gives_its_logits(preset):
    config = gj.ModelConfig.from_dict(gj.ModelConfig.preset(preset).to_dict() | SHAPE)
    model = gj.load(WRITTEN / f"google-{config.family}", config=config, dtype="float32")
    expected = np.load(WRITTEN / f"google-{config.family}.npz")
    logits = gj.forward(model.config, model.params, expected["ids"])[0]
    tiny.assert_same_logits(np.asarray(logits), expected["logits"])
