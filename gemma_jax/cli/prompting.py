"""What `generate` and `chat` share: --escapes, --show-tokens, and flags that name JSON files."""

import argparse
import json
from typing import Any

from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions
from gemma_jax.batch.prompts import unescaped
from gemma_jax.cli import flags
from gemma_jax.cli.console import note
from gemma_jax.data.readers import open_text
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.text.schemas import MAX_GRAMMAR_CHARACTERS

# Only a flag can name a file. The options themselves never do, whoever sets them.
FILE_HELPS = {
    name: f"{GenerationOptions.specs()[name].help}, or a file of that JSON"
    for name in ("json_schema", "tools")
}
_MAX_FILE_CHARACTERS = 16 * MAX_GRAMMAR_CHARACTERS  # That limit doesn't count indentation.


class Escapes:
    """Applies --escapes to a text, or hints once that the flag may be wanted."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._hinted = False

    def apply(self, text: str) -> str:
        self.hint(text)
        return unescaped(text) if self._enabled else text

    def hint(self, text: str) -> None:
        if self._enabled or self._hinted:
            return
        if "\\n" in text and "\n" not in text:
            note("hint: \\n is taken as a backslash and an n. Pass --escapes to make it a newline.")
            self._hinted = True


def add_escapes_flag(group: argparse._ActionsContainer) -> None:
    about = r"turn a typed \n, \t and \\ into a newline, a tab and a backslash"
    group.add_argument("--escapes", action="store_true", help=about)


def apply_escapes(args: argparse.Namespace) -> Escapes:
    """Rewrite the flags that hold text, and return the same treatment for prompts."""
    escapes = Escapes(args.escapes)
    for name in ("template", "system"):
        if getattr(args, name, None):
            setattr(args, name, escapes.apply(getattr(args, name)))
    if args.stop:
        args.stop = [escapes.apply(stop) for stop in args.stop]
    return escapes


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Only the flags that were typed, since a checkpoint has defaults for the others."""
    given = flags.given(args, GenerationOptions)
    for name in FILE_HELPS:
        if name in given and not given[name].lstrip().startswith(("{", "[")):
            given[name] = _json_file(name, given[name])
    return given


def _json_file(name: str, path: str) -> str:
    try:
        with open_text(path) as file:
            text = file.read(_MAX_FILE_CHARACTERS)
    except GemmaJaxError as error:
        raise GemmaJaxError(Option(name), " takes JSON or a file's path. ", error) from None
    if len(text) == _MAX_FILE_CHARACTERS:
        raise GemmaJaxError(
            Option(name, path), f" is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters."
        )
    return text


def show_tokens(model: Model, ids: list[int]) -> None:
    lines = [f"The model gets {counted(len(ids), 'token')}:"]
    for token in ids:
        piece = model.tokenizer.piece(token) if model.tokenizer else ""
        lines.append(f"{token:>8}  {json.dumps(piece, ensure_ascii=False)}")
    note("\n".join(lines))
