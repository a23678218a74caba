"""What `generate` and `chat` share: their options and escapes, loading, and printing a reply."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Sequence

from gemma_jax import processes
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.load import load
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions, PlacementOptions
from gemma_jax.api.outputs import Completion, Delta, ReplyStream
from gemma_jax.api.precompile import FirstCall, precompiling
from gemma_jax.batch.prompts import Prompter, unescaped
from gemma_jax.batch.results import as_json, cut_error, json_line
from gemma_jax.cli import flags
from gemma_jax.data.readers import open_text
from gemma_jax.data.rows import Row
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.progress import note, printable
from gemma_jax.text.messages import Json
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


def given_options(args: argparse.Namespace) -> Json:
    """Only the flags that were typed, since a checkpoint has defaults for the others."""
    given = flags.given(args, GenerationOptions)
    for name in FILE_HELPS:
        if name in given and not given[name].lstrip().startswith(("{", "[")):
            given[name] = _json_file(name, given[name])
    GenerationOptions.of(given)  # A mistake is refused before a model is loaded.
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


def load_and_compile(
    args: argparse.Namespace, given: Json, prompter: Prompter, prompt: Row | str, streamed: bool
) -> Model:
    """Load the model, and compile its call for `prompt` while the weights are read."""

    def compile_ahead(abstract: Model) -> None:
        abstract.config.check_generates("This command")
        if not processes.several():
            options = options_for(abstract, given)
            call = FirstCall(prompter.encode(abstract, prompt, options), options, streamed)
            compiling.enter_context(precompiling(abstract, call))

    with contextlib.ExitStack() as compiling:
        return flags.load_model(args, compile_ahead)


def with_draft(options: Json, args: argparse.Namespace) -> Json:
    """`options` with a model in place of a draft's name. It is placed as the main model is."""
    if args.draft in (None, "prompt"):
        return options
    return options | {"draft": load(args.draft, **flags.given(args, PlacementOptions))}


def print_stream(stream: ReplyStream, options: GenerationOptions) -> None:
    text = _print_reply(stream.deltas())
    _report_cut(options, [text] if stream.finish_reason == "length" else [])


def print_completions(
    completions: list[Completion], options: GenerationOptions, in_json: bool = False
) -> None:
    if in_json:
        sys.stdout.write(json_line(as_json(completions, options)))
    else:
        for number, reply in enumerate(completions, 1):
            if options.num_return is not None:
                note(f"--- {number} of {options.num_return} ---")
            whole = Delta(None, reply.text or "", tuple(reply.tool_calls), reply.thought or "")
            _print_reply([whole])
    _report_cut(options, [each.text for each in completions if each.finish_reason == "length"])


def _report_cut(options: GenerationOptions, texts: Sequence[str | None]) -> None:
    """Say that the token limit ended the replies `texts`. Under a constraint, that is an error."""
    if error := cut_error(options, texts):
        raise error
    if texts and options.max_new_tokens:
        limit = counted(options.max_new_tokens, "token")
        subject = "The reply was" if len(texts) == 1 else f"{len(texts)} replies were"
        note(f"{subject} cut at {limit}. For more, raise --max-new-tokens.")


def _print_reply(deltas: Iterable[Delta]) -> str:
    """Print and return the text. Calls follow it as JSON, and a thought goes to standard error."""
    text, in_thought = "", False
    calls: list[Json] = []
    for delta in deltas:
        if delta.thought:
            label = "" if in_thought else "[thought] "
            print(label + printable(delta.thought), end="", file=sys.stderr, flush=True)
            in_thought = True
        if delta.text and in_thought:
            note("\n")
            in_thought = False
        print(delta.text, end="", flush=True)
        text += delta.text
        calls += delta.tool_calls
    if in_thought:
        note("")
    if text or not calls:
        print()
    print("".join(map(json_line, calls)), end="", flush=True)
    return text
