"""transformers' own forward pass, for those who have it installed."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemma_jax.checkpoints import Checkpoint, file_kind
from gemma_jax.errors import GemmaJaxError
from gemma_jax.verification.activations import Trace


def transformers_trace(checkpoint: Checkpoint, ids: list[int]) -> Trace:
    files, rows = checkpoint.files, checkpoint.config.vocab_size
    try:
        import torch

        model = _load(files[0], files[1:], rows, checkpoint.base_precision.dtype)
        layers = next(
            module.layers
            for name, module in model.named_modules()
            if hasattr(module, "embed_tokens") and "vision" not in name
        )
        states = []
        layers[0].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
        for layer in layers:
            layer.register_forward_hook(
                lambda _, __, out: states.append(out[0] if isinstance(out, tuple) else out)
            )
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([ids], device=model.device)).logits
    except ImportError as error:
        raise GemmaJaxError(
            f"The transformers reference needs a package that isn't installed ({error}). "
            "Run `pip install torch transformers peft`."
        ) from error
    except Exception as error:  # It has no exception class of its own.
        raise GemmaJaxError(
            f"transformers can't run {files[0]} ({error!s:.300}). Give the Hugging Face checkpoint "
            "that it came from as the second model."
        ) from error
    *hidden, last = (tensor[0].float().cpu().numpy() for tensor in (*states, logits))
    return Trace(hidden, last)


def _load(weights: Path, adapters: Sequence[Path], vocab_size: int, base_dtype: str) -> Any:
    import torch
    import transformers

    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained,
        dtype=torch.float32,
        attn_implementation="eager",  # The others can't apply the soft cap.
        trust_remote_code=False,
    )
    if weights.is_dir():
        raise ValueError("it is an Orbax checkpoint")
    is_gguf = file_kind(weights) == "gguf"
    model = load(weights.parent, gguf_file=weights.name) if is_gguf else load(weights.parent)
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        model = model.dequantize(torch.float32)  # Its kernels round the activations too.
    if base_dtype == "bfloat16":  # The values that the adapter was trained on.
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
    if adapters and model.get_input_embeddings().num_embeddings != vocab_size:
        model.resize_token_embeddings(vocab_size)
    for index, folder in enumerate(adapters):
        import peft

        base = model.merge_and_unload() if index else model
        model = peft.PeftModel.from_pretrained(base, str(folder))
    return model.eval()
