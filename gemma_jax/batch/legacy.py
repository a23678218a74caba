"""Finishes a batch file that 0.1.0 or 0.2.0 began. A new run uses nothing from this file.

One output must not mix two meanings, so the remaining rows follow the rules of 0.2.0:

- Any column with an option's name sets that option, and generation_config.json isn't applied.
- A control token's name in a field is that token, and {Several Words} may stay unfilled.
- Copies of a seeded prompt get the same sample, and a reply cut under a constraint is no error.
- int4 weights are rounded as they were then.
- The run id is a digest alone, with a weaker checksum of the weights.
"""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp

from gemma_jax.api.adapters import with_legacy_int4
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.batch.prompts import Prompter
from gemma_jax.batch.results import NumberedRecord
from gemma_jax.batch.rows import BatchRow, BatchRun
from gemma_jax.data.record import Record
from gemma_jax.data.rows import Continuation, Row
from gemma_jax.data.template import WORD, PromptTemplate
from gemma_jax.model.params import named_tensors, tensor_specs
from gemma_jax.ops.target import Program
from gemma_jax.ops.weights import Weight, stored_mode


def is_legacy(output: Path) -> bool:
    """Whether `output` is a file of results that 0.1.0 or 0.2.0 began."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if output.is_file():
            with output.open("rb") as file:
                return bool(re.fullmatch("[0-9a-f]{12}", json.loads(file.readline())["run"]))
    return False


class LegacyRun(BatchRun):
    strict_cells = False

    def __init__(self, model: Model, given: Mapping[str, object], prompter: Prompter) -> None:
        model = dataclasses.replace(with_legacy_int4(model), sampling={})
        prompter = _LegacyPrompter(**dataclasses.asdict(prompter))
        super().__init__(model, given, prompter, row_options=True)

    def numbered(self, records: Iterator[Record]) -> Iterator[NumberedRecord]:
        return (NumberedRecord(**vars(record)) for record in records)

    def cut_error(self, row: BatchRow) -> None:
        return None

    def run_ids(self, draft_name: str | None) -> list[str]:
        model, settings = self.model, self.settings(draft_name)
        weights, specs = named_tensors(model.params), tensor_specs(model.config)
        sum_of_bits = Program(_sum_of_bits, model.target)

        def sums_of(weight: Weight) -> list[int]:
            return [int(sum_of_bits(leaf)) for leaf in jax.tree.leaves(weight)]

        def digest(by_name: dict[str, list[int]]) -> str:
            return self.digest([each for sums in by_name.values() for each in sums], settings)

        sums = {name: sums_of(weight) for name, weight in weights.items()}
        ids = [digest(sums)]
        if stored_mode(model.params.embedding) and model.params.final_norm.dtype == jnp.float32:
            # In 0.1.0, a quantised model's norms were bfloat16 whatever the checkpoint's precision.
            norms = [name for name in weights if specs[name].role == "norm"]
            narrowed = {name: sums_of(weights[name].astype(jnp.bfloat16)) for name in norms}
            ids.append(digest(sums | narrowed))
        return ids


def _sum_of_bits(leaf: jax.Array) -> jax.Array:
    """It misses swapped rows and a negated matrix, which is why new runs don't use it."""
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        leaf = jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return leaf.astype(jnp.uint32).sum(dtype=jnp.uint32)


class _LegacyPrompter(Prompter):
    @functools.cached_property
    def layout(self) -> PromptTemplate | None:
        return None if self.template is None else _LegacyTemplate(self.template)

    def encode(
        self, model: Model, prompt: Row | str, options: GenerationOptions | None = None
    ) -> list[int]:
        if isinstance(prompt, Continuation):
            prompt = dataclasses.replace(prompt, literal=())
        return super().encode(model, prompt, options)


class _LegacyTemplate(PromptTemplate):
    def _must_be_filled(self, name: str) -> bool:
        return bool(WORD.fullmatch(name))
