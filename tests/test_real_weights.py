import pydoc_data.topics

import pytest
import torch
import transformers

import gemma_jax as gj
from tests import real, tiny

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "日本で一番高い山は",
    "Once upon a time,  in a village by the sea,\n",
    pydoc_data.topics.topics["execmodel"][:3200],  # Longer than Gemma 3's window of 512.
]


@pytest.mark.parametrize(
    "source", [lambda: real.SMOLLM, real.gemma3_folder], ids=["smol", "gemma3"]
)
@pytest.mark.slow
@pytest.mark.optimized
def test_64_greedy_tokens_equal_transformers(source):
    ours = gj.load(source(), dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        source(), dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source())
    for prompt in PROMPTS:
        ids = ours.encode(prompt)
        assert ids == tokenizer(prompt).input_ids
        out = ours.generate(prompt, max_new_tokens=64, ignore_eos=True)
        # transformers reads our text in one pass. If it would choose each token, it would write it.
        expected = tiny.reference_logits(theirs, ids + out.tokens[:-1], logits_to_keep=64)
        assert out.tokens == expected.argmax(-1).tolist()
    assert len(ids) > 512
