"""Embeds the records of a file, some at a time, into JSON Lines or a NumPy array."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from gemma_jax.api.embedding import Embedder
from gemma_jax.batch.output import check_name, naming_write_errors
from gemma_jax.batch.results import json_line, kept_fields, strict_json
from gemma_jax.checkpoints.atomic import replace_file, sole_writer
from gemma_jax.data.record import Record, is_text, key
from gemma_jax.errors import GemmaJaxError, Option

# The limits on the rows that are in memory at one time. More would pack no better.
_MAX_ROWS, _MAX_TOKENS, _MAX_CHARACTERS = 4096, 1 << 17, 1 << 24
_RESERVED = {"line", "embedding", "error"}


@dataclass
class Embedded:
    """A row of the file, which ends with either a vector or an error."""

    record: Record
    ids: list[int]
    error: GemmaJaxError | None = None
    vector: np.ndarray | None = None


Write = Callable[[Embedded], None]


def text_of(record: Record, field: str) -> str:
    if record.fields is None:
        raise GemmaJaxError(record.error)
    found = [value for name, value in record.fields.items() if key(name) == key(field)]
    if not found:
        present = ", ".join(map(repr, record.fields))[:200] or "nothing"
        raise GemmaJaxError(
            f"It has no {field!r}, only {present}. Name the text's field with ",
            Option("field"),
            ".",
        )
    if len(found) > 1:
        raise GemmaJaxError(f"It has {field!r} in two spellings. Keep one of them.")
    (value,) = found
    if not is_text(value) or value != value:
        raise GemmaJaxError(f"Its {field} should be text, not {value!r:.60}.")
    return value if isinstance(value, str) else strict_json(value)


def embedded(
    embedder: Embedder, records: Iterable[Record], field: str, advance: Callable[[int], object]
) -> Iterator[Embedded]:
    """The records in their own order. A bad one fails alone. `advance` counts those done."""
    for group in _groups(_encoded(embedder, record, field) for record in records):
        good = [row for row in group if row.error is None]
        found = embedder.vectors([row.ids for row in good], advance)
        for row, vector in zip(good, found, strict=True):
            row.vector = vector
        advance(len(group) - len(good))
        yield from group


def check_output(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise GemmaJaxError(f"{path} is no plain file. Name one, such as vectors.jsonl.")
    check_name(path, (".jsonl", ".npy"))
    if path.exists() and not overwrite:
        raise GemmaJaxError(
            f"{path} already exists. Choose another name, or pass ",
            Option("overwrite", True),
            " to replace it.",
        )


@contextlib.contextmanager
def writer(
    path: Path | None, overwrite: bool, size: int, spell: Callable[[Option], str]
) -> Iterator[Write]:
    """A function that writes a row to standard output, or to `path`, which appears when whole."""

    def as_line(row: Embedded) -> str:
        result = {"error": row.error.spelled(spell)} if row.error else {"embedding": _floats(row)}
        fields = kept_fields(row.record.fields or {}, _RESERVED)
        return json_line({"line": row.record.line, **fields, **result})

    if path is None:
        yield lambda row: print(as_line(row), end="")
        return
    target = path.resolve()
    with naming_write_errors(path), sole_writer(target) as staging:
        with (staging / target.name).open("wb") as file:
            if path.suffix.lower() == ".npy":
                yield from _array_writer(file, size)
            else:
                yield lambda row: file.writelines([as_line(row).encode()])
        check_output(target, overwrite)  # Hours may have passed.
        replace_file(staging / target.name, target)


def _encoded(embedder: Embedder, record: Record, field: str) -> Embedded:
    try:
        return Embedded(record, embedder.encode(text_of(record, field)))
    except GemmaJaxError as error:
        return Embedded(record, [], error)


def _groups(rows: Iterable[Embedded]) -> Iterator[list[Embedded]]:
    group: list[Embedded] = []
    tokens = characters = 0
    for row in rows:
        group.append(row)
        tokens += len(row.ids)
        characters += len(str(row.record.fields))
        if len(group) >= _MAX_ROWS or tokens >= _MAX_TOKENS or characters >= _MAX_CHARACTERS:
            yield group
            group, tokens, characters = [], 0, 0
    yield group


def _floats(row: Embedded) -> list[float]:
    """The fewest digits that read back as the same float32."""
    assert row.vector is not None
    return list(map(float, row.vector.astype(str)))


def _array_writer(file: IO[bytes], size: int) -> Iterator[Write]:
    """A row with an error is NaN, so that the others keep their places."""
    header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (0, size)}
    np.lib.format.write_array_header_1_0(file, header)  # It leaves room for any count of rows.
    start = file.tell()

    def write(row: Embedded) -> None:
        vector = np.full(size, np.nan) if row.vector is None else row.vector
        file.write(vector.astype("<f4").tobytes())

    yield write
    rows = (file.tell() - start) // (4 * size)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, size)})
