"""Resuming: the run id that each row carries, and which rows of an earlier output are kept.

It is a digest of all that decides a result, a hyphen, and `max_new_tokens`. That limit stands apart
so that a run can go on under a higher one. The ids of 0.1.0 and 0.2.0 are a digest alone.

Every result must be found in the input, in order. A row with an error may have been mended since:
changed, removed or split into several. From there on, lines may have moved and rows be new.
Under a higher `max_new_tokens`, every row is treated in that way, so the errors are tried again.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import jax
import jax.numpy as jnp

from gemma_jax.api.fingerprint import weights_digest
from gemma_jax.api.model import Model
from gemma_jax.batch.results import NumberedRecord, RowFormat, Tally, Written, json_line
from gemma_jax.batch.rows import BatchRun
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.model.params import named_tensors, tensor_specs
from gemma_jax.ops.target import Program
from gemma_jax.ops.weights import Weight, stored_mode
from gemma_jax.run_settings import recorded

GAP = b"\n"  # In `later`, the place of a row that is to be generated.
_ROW_START = b'{"line": '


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


class Resumption:
    """What follows the first mended row waits in temporary files, so memory stays flat."""

    def __init__(self, path: Path, row_format: RowFormat) -> None:
        self._path = path
        self._format = row_format
        self.tally = Tally()  # Of the rows that stand as they are,
        self.size = 0  # and their bytes.
        self.taken = 0  # Records that were read from the input.
        self.gaps: list[list[int]] = []  # The start and stop of each run of those to generate.
        self.later = tempfile.TemporaryFile()  # noqa: SIM115 (see close)
        self._mended = tempfile.TemporaryFile()  # noqa: SIM115

    def check(self, file: BinaryIO, records: Iterator[NumberedRecord]) -> None:
        """Take from `records` up to the last one that `file` answers. Nothing is changed."""
        rows = self._rows(file)
        for row, size in rows:
            record = next(records, None)
            same_limit = row["run"] in self._format.runs
            same_line = record is not None and row["line"] == record.line
            if record and same_limit and same_line and self._format.has_fields_of(row, record):
                self.tally.count(row)
                self.size += size
                self.taken += 1
            elif _is_dispensable(row) or not same_limit:
                rest = itertools.chain([row], (later for later, _ in rows))
                self._follow_mended(rest, record, records)
                break
            else:
                raise self._other_prompts(row)
        self.later.seek(0)

    def mended_records(self) -> Iterator[NumberedRecord]:
        self._mended.seek(0)
        return (NumberedRecord(**json.loads(line)) for line in self._mended)

    def close(self) -> None:
        self.later.close()
        self._mended.close()

    def _follow_mended(
        self,
        rows: Iterator[Written],
        record: NumberedRecord | None,
        records: Iterator[NumberedRecord],
    ) -> None:
        """`record` has been read and not yet placed."""
        # A new copy of a seeded prompt takes the sample of the next, so the later ones all move.
        moved: set[int | None] = set()
        for row in rows:
            record = record or next(records, None)
            if _is_dispensable(row):  # It is tried again, if it is still there.
                if record and self._format.has_fields_of(row, record):
                    self._leave_gap(record)
                    record = None
                continue
            while record and not self._format.has_fields_of(row, record):
                moved.add(record.draw)
                self._leave_gap(record)
                record = next(records, None)
            if record is None:
                raise self._other_prompts(row)
            if record.first_sample and record.draw in moved:
                self._leave_gap(record)
            else:
                kept = row | {"line": record.line, "run": self._format.runs[0]}
                self.later.write(json_line(kept).encode())
                self.taken += 1
            record = None
        if record:
            self._leave_gap(record)

    def _leave_gap(self, record: NumberedRecord) -> None:
        self.later.write(GAP)
        self._mended.write(json.dumps(vars(record)).encode() + b"\n")
        if not self.gaps or self.gaps[-1][1] != self.taken:
            self.gaps.append([self.taken, self.taken])
        self.taken += 1
        self.gaps[-1][1] = self.taken

    def _rows(self, file: BinaryIO) -> Iterator[tuple[Written, int]]:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                return  # The run was killed as it wrote this row.
            try:
                row = json.loads(line)
                accepted, _ = self._format.accepts(row), row["line"]
            except (ValueError, TypeError, KeyError, RecursionError):
                raise self._refusal(f"its line {number} isn't a row of results") from None
            if not accepted:
                raise self._other_run()
            yield row, len(line)

    def _other_run(self) -> GemmaJaxError:
        refusal = self._refusal("it was made with another model or other options")
        if not self._format.legacy:
            return refusal
        return GemmaJaxError(
            refusal,
            " An earlier release began it. If it used an adapter, add ",
            Option("requantize_base", "none"),
            " to finish it with the adapter merged as it was then.",
        )

    def _other_prompts(self, row: Written) -> GemmaJaxError:
        return self._refusal(f"it was made from other prompts (see their line {row['line']})")

    def _refusal(self, reason: str) -> GemmaJaxError:
        return GemmaJaxError(
            f"{self._path} exists and can't be resumed: {reason}. Name another ",
            Option("output"),
            ", or pass ",
            Option("overwrite", True),
            " to start again.",
        )


def _is_dispensable(row: Written) -> bool:
    """An error, or what 0.1.0 generated for a table's repeated header."""
    own_names = sum(name.removeprefix("input_") == value for name, value in row.items())
    return "error" in row or own_names > 1
