"""Forward passes in float32, ours and transformers', and the comparison of their activations."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.files import file_kind
from gemma_jax.checkpoints.tensor import Tensor
from gemma_jax.config import LayerSpec
from gemma_jax.errors import GemmaJaxError
from gemma_jax.model.attention import LayerKV
from gemma_jax.model.decoder import BlockInputs, Inputs, decoder, jitted_block, unembed
from gemma_jax.model.params import Params, TensorSpec, build_params
from gemma_jax.verification.report import Report

_FLOAT32_NOISE = 1e-3
_GROWTH = 25  # How much larger than the weights' rounding the activations' may become.


class Trace(NamedTuple):
    states: list[np.ndarray]  # [time, width]: the first layer's input, then each layer's output.
    logits: np.ndarray  # [time, vocab]


def trace(checkpoint: Checkpoint, ids: list[int]) -> Trace:
    """The model's own `decoder` and `unembed`, given each weight only when it is needed."""
    config, tensors = checkpoint.config, checkpoint.tensors
    states = []

    def read_and_run(index: int, spec: LayerSpec, arrays: BlockInputs) -> tuple[jax.Array, LayerKV]:
        states.append(np.asarray(arrays.x)[0])
        layer = jax.tree.map(lambda tensor: _whole(tensors[tensor.name]), arrays.layer)
        return jitted_block(config, spec, *arrays._replace(layer=layer))

    def read(spec: TensorSpec) -> jax.Array:
        """A table gets only the text's own rows, so token i is row i."""
        tensor = tensors[spec.name]
        if spec.role != "table":
            return jnp.asarray(_whole(tensor))
        return jnp.asarray(np.concatenate([tensor.floats(slice(i, i + 1)) for i in ids]))

    specs = build_params(config, lambda spec: spec)
    params = jax.tree.map(read, dataclasses.replace(specs, layers=(), head=None))
    params = dataclasses.replace(params, layers=specs.layers)
    inputs = Inputs(jnp.arange(len(ids))[None], jnp.ones((1, len(ids)), bool))
    x, _ = decoder(config, params, inputs, run_block=read_and_run)
    states.append(np.asarray(x)[0])

    def logits_for(head: jax.Array) -> np.ndarray:
        """The logits of the tokens in one block of the head's rows."""
        embedding, untied = (head, None) if config.tied_head else (params.embedding, head)
        return np.asarray(unembed(config, Params(embedding, (), params.final_norm, untied), x[0]))

    head = checkpoint.head
    logits = [logits_for(jnp.asarray(head.floats(rows))) for rows in head.blocks()]
    return Trace(states, np.concatenate(logits, axis=1))


def _whole(tensor: Tensor) -> np.ndarray:
    values = np.empty(tensor.shape, np.float32)
    for rows in tensor.blocks():
        values[rows] = tensor.read(rows)
    return values


def compare_traces(
    report: Report, first: Trace, second: Trace, rounding: float, by_reference: bool
) -> None:
    """`rounding` is the largest difference between the weights that their formats explain."""
    vocab = min(first.logits.shape[1], second.logits.shape[1])
    ours, theirs = first.logits[:, :vocab], second.logits[:, :vocab]
    stages = ["embedding", *(f"layers.{index}" for index in range(len(first.states) - 1))]
    pairs = dict(zip(stages, zip(first.states, second.states, strict=False), strict=False))
    gaps = {name: _gap(*pair) for name, pair in (pairs | {"logits": (ours, theirs)}).items()}
    limit = _FLOAT32_NOISE + _GROWTH * rounding
    parting = next((name for name, gap in gaps.items() if not gap <= limit), None)
    agreement = float(np.mean(ours.argmax(1) == theirs.argmax(1)))
    report.comparison["tokens"] = len(ours)
    report.comparison["activations"] = gaps
    report.comparison["first_parting"] = parting
    divergences = [_kl(*rows) for rows in zip(ours, theirs, strict=True)]
    report.comparison["kl_divergence"] = float(np.mean(divergences))
    report.comparison["top1_agreement"] = agreement
    if parting:
        # Where our own forward pass ran both, on weights that agree, only rounding can have grown.
        wrong = report.problems or by_reference
        finding = f"The activations first part at {parting}, by {gaps[parting]:.2%}."
        (report.problems if wrong else report.warnings).insert(0, finding)
    if agreement < 0.9 and report.sound:
        (report.problems if agreement < 0.25 else report.warnings).append(
            f"The models agree on only {agreement:.0%} of next tokens. Keep more bits."
        )


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    """The root mean square, over positions, of the difference as a share of the size."""
    if x.shape != y.shape:
        return math.inf
    sizes = np.maximum(np.linalg.norm(x, axis=1), 1e-30)
    return float(np.sqrt(np.mean((np.linalg.norm(x - y, axis=1) / sizes) ** 2)))


def _kl(*logits: np.ndarray) -> float:
    shifted = [row.astype(np.float64) - row.max() for row in logits]
    p, q = (row - np.log(np.exp(row).sum()) for row in shifted)
    return float(np.maximum(0.0, (np.exp(p) * (p - q)).sum()))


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
