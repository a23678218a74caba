"""Turn every text in a file into a unit vector.

examples:
  gemma-jax embed --model google/embeddinggemma-2 --task document notes.txt --output notes.npy
  gemma-jax embed --model google/embeddinggemma-2 --field body posts.csv --output posts.jsonl
  echo "Why is the sky blue?" | gemma-jax embed --model google/embeddinggemma-2 --task query
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from gemma_jax import processes
from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.options import ListOptions
from gemma_jax.batch import embeddings
from gemma_jax.batch.results import Tally
from gemma_jax.cli import flags
from gemma_jax.data.readers import read_records
from gemma_jax.data.record import Record, key
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.progress import note, progress_bar

_ROWS_TO_FIND_THE_FIELD = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "text lines, JSON, CSV or Parquet (default or -: standard input)"
    add("file", nargs="?", metavar="FILE", help=about)
    add("--field", default="text", metavar="NAME", help="that has a row's text (default: text)")
    add("--output", metavar="FILE", help="a .npy array, or JSON Lines (default: standard output)")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    flags.add_flags(parser, EmbeddingOptions)
    flags.add_flags(parser, ListOptions, only=["progress"])
    flags.add_model_flags(parser, "an embedding model: a folder, a file or a hub name")


def run(args: argparse.Namespace) -> int:
    options = EmbeddingOptions.of(flags.given(args, EmbeddingOptions))
    if args.model is None:
        raise GemmaJaxError("There is no model. Pass --model google/embeddinggemma-2, or another.")
    output, records = _output(args), _records(args)
    model = flags.load_model(args)
    embedder = Embedder(model, options)
    tally, spell = Tally(), flags.spelling(args)
    own_output = output if processes.is_leader() else None  # The others print to no one.
    shown = output is not None and args.progress is not False
    with (
        embeddings.writer(own_output, args.overwrite, embedder.dimensions, spell) as write,
        progress_bar(total=None, shown=shown, unit="text") as bar,
    ):
        for row in embeddings.embedded(embedder, records, args.field, bar.update):
            write(row)
            error = {"error": row.error.spelled(spell)} if row.error else {}
            tally.count({"line": row.record.line, **error})
    for message in tally.first_errors:
        note(f"{_name(args)}, {message}")
    where = f" in {output}" if output else ""
    truncated = embedder.truncated_texts
    cut = f", {truncated:,} cut to {embedder.max_tokens:,} tokens" if truncated else ""
    note(f"{counted(tally.rows, 'row')}{where}, {tally.errors:,} with an error{cut}.")
    return 1 if tally.errors else 0


def _name(args: argparse.Namespace) -> str:
    return "Standard input" if args.file in (None, "-") else args.file


def _output(args: argparse.Namespace) -> Path | None:
    if args.output in (None, "-"):
        if args.overwrite:
            raise GemmaJaxError("--overwrite only applies to --output. Add that, or leave it out.")
        return None
    output, source = Path(args.output).expanduser(), Path(args.file or "-").expanduser()
    if output.exists() and source.exists() and output.samefile(source):
        raise GemmaJaxError("--output is the file of texts itself. Name another file.")
    embeddings.check_output(output, args.overwrite)
    return output


def _records(args: argparse.Namespace) -> Iterator[Record]:
    """A file that gives no text is refused before the model is loaded."""
    if args.file is None and sys.stdin.isatty():
        raise GemmaJaxError("There are no texts. Name a file, or pipe them in, one on each line.")
    records = read_records(args.file or "-", {key(args.field)})
    first = list(itertools.islice(records, _ROWS_TO_FIND_THE_FIELD))
    problems = []
    for record in first:
        try:
            embeddings.text_of(record, args.field)
        except GemmaJaxError as error:
            problems.append(GemmaJaxError(f"{_name(args)}, line {record.line}: ", error))
        else:
            return itertools.chain(first, records)
    raise problems[0] if problems else GemmaJaxError(f"{_name(args)} has no texts.")
