"""transformers' `generate`. Arguments: a checkpoint, and a dtype with or without "-compiled"."""

import sys

import torch
import transformers

from benchmarks.engines import serve

transformers.logging.disable_progress_bar()
source, kind = sys.argv[1:]
dtype, _, compiled = kind.partition("-")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)
# On a GPU, a static cache makes `generate` compile its step.
options = {"cache_implementation": "static"} if compiled else {}


def generate(prompts: list[list[int]], count: int) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in prompts], device=device)
    out = model.generate(
        ids, attention_mask=ids != 0, max_new_tokens=count, eos_token_id=None, **options
    )
    assert out.cpu().shape[1] == longest + count


serve(generate)
