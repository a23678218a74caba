"""The id that each row of a batch file carries, so that two different runs are never mixed.

It is a digest of all that decides a result, a hyphen, and `max_new_tokens`. That limit stands apart
so that a run can go on under a higher one. The ids of 0.1.0 and 0.2.0 are a digest alone.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp

from gemma_jax.api.fingerprint import weights_digest
from gemma_jax.api.model import Model
from gemma_jax.batch.rows import BatchRun
from gemma_jax.model.params import named_tensors, tensor_specs
from gemma_jax.ops.target import Program
from gemma_jax.ops.weights import Weight, stored_mode
from gemma_jax.recorded import recorded


def is_legacy(output: Path) -> bool:
    """Whether `output` is a file of results that 0.1.0 or 0.2.0 began."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if output.is_file():
            with output.open("rb") as file:
                return bool(re.fullmatch("[0-9a-f]{12}", json.loads(file.readline())["run"]))
    return False


def run_ids(run: BatchRun, draft_name: str | None = None) -> list[str]:
    """The id for new rows, and then any other that the rows of this run may have.

    The model counts by its content. A draft model counts by `draft_name`, or else by its own name.
    """
    model, options = run.model, run.options
    if isinstance(options.draft, Model):
        options = dataclasses.replace(options, draft=draft_name or options.draft.name)
    settings = recorded(options) | recorded(dataclasses.replace(run.prompter, legacy=False))
    if run.legacy:
        return _legacy_ids(model, settings)
    limit = settings.pop("max_new_tokens")
    settings |= {
        "row_options": run.row_options,
        "generation_config": model.sampling,
        "suppressed_ids": model.suppressed_ids,
    }
    return [f"{_digest(model, weights_digest(model), settings)}-{limit}"]


def _digest(model: Model, weights: object, settings: dict[str, object]) -> str:
    facts = [recorded(model.config), model.stop_ids, model.cache_dtype, weights, settings]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    if model.tokenizer is not None:
        for _, content in sorted(model.tokenizer.files().items()):
            digest.update(content)
    return digest.hexdigest()[:12]


def _legacy_ids(model: Model, settings: dict[str, object]) -> list[str]:
    weights, specs = named_tensors(model.params), tensor_specs(model.config)
    sum_of_bits = Program(_sum_of_bits, model.target)

    def sums_of(weight: Weight) -> list[int]:
        return [int(sum_of_bits(leaf)) for leaf in jax.tree.leaves(weight)]

    def digest(by_name: dict[str, list[int]]) -> str:
        return _digest(model, [each for sums in by_name.values() for each in sums], settings)

    sums = {name: sums_of(weight) for name, weight in weights.items()}
    ids = [digest(sums)]
    if stored_mode(model.params.embedding) and model.params.final_norm.dtype == jnp.float32:
        # In 0.1.0, a quantised model's norms were bfloat16 whatever the checkpoint's precision.
        norms = [name for name in weights if specs[name].role == "norm"]
        narrowed = {name: sums_of(weights[name].astype(jnp.bfloat16)) for name in norms}
        ids.append(digest(sums | narrowed))
    return ids


def _sum_of_bits(leaf: jax.Array) -> jax.Array:
    """It misses swapped rows and a negated matrix, so only old files are held against it."""
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        leaf = jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return leaf.astype(jnp.uint32).sum(dtype=jnp.uint32)
