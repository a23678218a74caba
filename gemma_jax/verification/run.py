"""`verify`: which checks run on one model, and which on two."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from gemma_jax.api.adapters import model_checkpoint
from gemma_jax.api.load import from_checkpoint
from gemma_jax.api.loaded import refuse_edits
from gemma_jax.api.model import Model
from gemma_jax.checkpoints.checkpoint import Checkpoint
from gemma_jax.checkpoints.fake_quant import AS_STORED
from gemma_jax.checkpoints.peft.config import SETTINGS
from gemma_jax.checkpoints.resolve import lacks_config, open_checkpoint
from gemma_jax.checkpoints.save import check_save_options
from gemma_jax.checkpoints.sources import Source
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import float_dtype
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.verification.activations import compare_traces, trace, transformers_trace
from gemma_jax.verification.report import Report
from gemma_jax.verification.weights import (
    check_tokenizer,
    check_towers,
    check_weights,
    compare_settings,
    compare_tensors,
    compare_towers,
    measure_adapter,
    with_query_scale_of,
)

MAX_TOKENS = 512
SAMPLE = (
    "The tide turned an hour before dawn, and the boats came in one, two, three at a time. "
    "By 7:45 the market had sold 1,260 kilos of herring.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Où est la gare ? Der Zug fährt um neun. 駅はどこですか。"
)
_PROMPTS = ("The capital of France is", "one, two, three,", "def fibonacci(n):")
_NEW_TOKENS = 16


def verify(
    a: Source | Model,
    b: Source | Model | None = None,
    *,
    reference: str | None = None,
    text: str | None = None,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    adapter: Source | Sequence[Source] | None = None,
    tokenizer: Source | Tokenizer | None = None,
    config: Source | ModelConfig | None = None,
    revision: str | None = None,
    requantize_base: str | None = None,
) -> Report:
    """Check that one model is sound, or that two are the same model.

    Two models are compared tensor by tensor and layer by layer, so neither has to fit in memory.

    Args:
        a: A loaded model, or any source that `load` takes.
        b: A second model or source, in any format, to compare with `a`.
        reference: "transformers" has that library run `b`, or `a` if there is no `b`.
        text: A text of up to 512 tokens to run, in place of the built-in samples.
        dtype: For one source, the dtype to generate in and to judge an adapter's rounding by.
        quantize: For one source, "int8" or "int4", to the same end.
        adapter: As for `load`. This and the next options apply to `a`.
        tokenizer: As for `load`.
        config: As for `load`. It also applies to a `b` that has no config of its own.
        revision: As for `load`.
        requantize_base: As for `load`.

    Returns:
        The findings. `report.sound` is true if there are no problems.

    Example:
        >>> gj.convert("demo", "demo-bf16", dtype="bfloat16", progress=False)
        >>> gj.verify("demo", "demo-bf16").sound
        True
    """
    alone = b is None and reference is None
    opening = {
        "adapter": adapter,
        "tokenizer": tokenizer,
        "config": config,
        "revision": revision,
        "requantize_base": requantize_base,
    }
    check_save_options("orbax", dtype, quantize)
    if reference not in (None, "transformers"):
        raise GemmaJaxError(
            Option("reference"), f" must be 'transformers' or None, not {reference!r}."
        )
    round_trip = requantize_base not in (None, AS_STORED)
    if reference and (isinstance(b or a, Model) or (b is None and round_trip)):
        raise GemmaJaxError("transformers needs a checkpoint's own files. Name them as b.")
    if (dtype != "auto" or quantize) and (not alone or isinstance(a, Model)):
        raise GemmaJaxError(
            Option("dtype"),
            " and ",
            Option("quantize"),
            " are for checking one source. A Model is taken as it is, and two models are compared "
            "as stored, in float32.",
        )
    if isinstance(a, Model) and (given := [k for k, v in opening.items() if v is not None]):
        raise GemmaJaxError(Option(given[0]), " applies to a source, not to a loaded Model.")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        first = _open(a, opening | {"quantize": quantize})
        shares_config = config and b and not isinstance(b, Model) and lacks_config(b)
        second = first if b is None else _open(b, {"config": config if shares_config else None})
    for checkpoint in (first, second):
        checkpoint.config.check_generates("verify")
    if reference and (mode := second.base_precision.quantize):
        raise GemmaJaxError(
            f"transformers can't hold the base of {second.name} in {mode}, as it was in training. "
            "Convert it to the hf format, and name that as b."
        )
    if reference and any(not (each.folder / SETTINGS).exists() for each in second.adapters):
        raise GemmaJaxError(
            f"peft can't read the adapter of {second.name}. Convert it to the hf format, and name "
            "that as b."
        )
    names = [first.name]
    if not alone:
        names.append(f"{second.name} in transformers" if reference else second.name)
    report = Report(names, warnings=list(dict.fromkeys(str(each.message) for each in caught)))
    distinct = [first] if b is None else [first, second]
    for checkpoint in distinct:
        check_tokenizer(report, checkpoint)
    finite = [check_weights(report, checkpoint) for checkpoint in distinct]
    if not all(finite):
        return report
    if b is None:
        check_towers(report, first)
    else:
        compare_towers(report, first, second)
    if alone:
        _check_running(report, a, first, text, dtype, quantize)
        return report

    measure_adapter(report, first, *_storage(second))
    sample = SAMPLE if text is None else text
    rounding = 0.0
    if b is not None:
        aligned = with_query_scale_of(second, first)
        compare_settings(report, aligned, second, sample)
        rounding = compare_tensors(report, aligned, second)
    ids = _sample_ids(distinct, sample, typed=text is not None)
    theirs = transformers_trace(second, ids) if reference else trace(second, ids)
    compare_traces(report, trace(first, ids), theirs, rounding, bool(reference))
    return report


def _open(source: Source | Model, options: dict[str, Any]) -> Checkpoint:
    if not isinstance(source, Model):
        return open_checkpoint(source, **options)
    refuse_edits(source, "verified")
    return model_checkpoint(source)


def _storage(checkpoint: Checkpoint) -> tuple[np.dtype, str | None]:
    """The dtype and mode nearest to how its matrices are stored. GGUF's norms are all float32."""
    matrix = checkpoint.tensors["layers.0.mlp.up"]
    mode = {8: "int8", 4: "int4"}.get(matrix.bits or 0)
    return matrix.dtype, mode


def _check_running(
    report: Report,
    source: Source | Model,
    checkpoint: Checkpoint,
    text: str | None,
    dtype: DTypeLike,
    quantize: str | None,
) -> None:
    if isinstance(source, Model):
        model = source
    else:
        name = "auto" if dtype == "auto" else float_dtype(dtype).name
        model = from_checkpoint(checkpoint, name, quantize)
    output = np.dtype(model.params.final_norm.dtype)
    measure_adapter(report, checkpoint, output, quantize)

    room = checkpoint.config.context_length
    count = min(_NEW_TOKENS, room // 2)
    prompts = [
        _sample_ids([checkpoint], prompt, typed=text is not None, seed=seed)[: room - count]
        for seed, prompt in enumerate(_PROMPTS if text is None else [text])
    ]
    try:
        outputs = model.generate(prompts, max_new_tokens=count, ignore_eos=True)
    except GemmaJaxError as error:
        report.problems.append(f"Generation fails: {error}")
        return
    show = checkpoint.tokenizer.decode if checkpoint.tokenizer else list
    for prompt, out in zip(prompts, outputs, strict=True):
        report.generations.append({"prompt": show(prompt), "output": show(out.tokens)})
    if all(len(set(out.tokens)) == 1 for out in outputs):
        report.problems.append(
            f"Generation is degenerate: each prompt gives one token over and over, such as token "
            f"{outputs[0].tokens[0]}. Compare with the checkpoint that it came from to see where."
        )
    elif all(len(set(out.tokens)) <= 3 for out in outputs):
        report.warnings.append("Generation is repetitive: no prompt gives over three tokens.")


def _sample_ids(checkpoints: list[Checkpoint], text: str, typed: bool, seed: int = 0) -> list[int]:
    """Ids that every model has a row for: the text's, or without a tokenizer random ones."""
    rows = min(each.config.vocab_size for each in checkpoints)
    limit = min(MAX_TOKENS, *(each.config.context_length for each in checkpoints))
    tokenizer = next((each.tokenizer for each in checkpoints if each.tokenizer), None)
    ids = [i for i in tokenizer.encode_prompt(text) if i < rows] if tokenizer else []
    if typed and not 0 < len(ids) <= limit:
        raise GemmaJaxError(
            Option("text"),
            f" needs a tokenizer, and must have from 1 to {limit} tokens, not {len(ids):,}.",
        )
    if not ids:
        ids = np.random.default_rng(seed).integers(0, rows, len(text) // 4).tolist()
    return ids[:limit]
