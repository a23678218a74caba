r"""Continue a prompt, or every prompt in a file.

examples:
  gemma-jax generate "one, two, three,"
  gemma-jax generate --model google/gemma-2-2b-it --chat "Why is the sky blue?"
  gemma-jax generate --model ./tuned --escapes --template 'Q: {prompt}\nA:' < question.txt
  gemma-jax generate --prompts prompts.csv --output out.jsonl
"""

import argparse
import json
import sys

from gemma_jax.api.generation_config import options_for
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions, ListOptions
from gemma_jax.batch.prompts import Prompter
from gemma_jax.batch.rows import BatchRow
from gemma_jax.batch.runner import open_batch, run_batch
from gemma_jax.cli import flags, prompting
from gemma_jax.data.readers import open_text
from gemma_jax.data.record import MAX_CHARACTERS
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.progress import note
from gemma_jax.text.messages import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("prompt", nargs="?", metavar="PROMPT", help="the prompt (default or -: standard input)")
    source("--prompt-file", metavar="FILE", help="one prompt: the whole of this file")
    source("--prompts", metavar="FILE", help="many prompts: text lines, JSON, CSV or Parquet")

    group = parser.add_argument_group("prompt")
    add = group.add_argument
    add("--template", metavar="TEXT", help="put the prompt in this text, at {prompt}")
    add("--chat", action="store_true", help="send the prompt as a user's turn in a chat")
    add("--system", metavar="TEXT", help="a system prompt; implies --chat")
    prompting.add_escapes_flag(group)
    add("--show-tokens", action="store_true", help="list the tokens that the model gets")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the text, tokens and log-probabilities as JSON")
    add("--output", metavar="FILE", help="with --prompts: write JSON Lines here, or resume")
    add("--overwrite", action="store_true", help="with --output: start again")
    group = parser.add_argument_group("with --prompts")
    about = "let a table's columns, or fields beside --template, set options such as temperature"
    group.add_argument("--row-options", action="store_true", help=about)
    flags.add_flags(group, ListOptions)
    flags.add_model_flags(parser)
    group = parser.add_argument_group("generation")
    flags.add_flags(group, GenerationOptions, helps=prompting.FILE_HELPS)


def run(args: argparse.Namespace) -> int:
    escapes = prompting.apply_escapes(args)
    given = prompting.given_options(args)
    prompter = Prompter(
        template=args.template, chat=args.chat, system=args.system, escapes=args.escapes
    )
    if args.overwrite and args.output is None:
        raise GemmaJaxError("--overwrite only applies to --output. Add that, or leave it out.")
    if args.prompts is not None:
        return _run_file(args, given, prompter, escapes)
    if args.output is not None:
        raise GemmaJaxError("--output goes with --prompts. For one prompt, redirect: > FILE.")
    if args.row_options:
        raise GemmaJaxError("--row-options goes with --prompts. Leave it out for one prompt.")
    for name in flags.given(args, ListOptions):
        raise GemmaJaxError(Option(name), " goes with --prompts. Leave it out for one prompt.")
    if args.top_logprobs and not args.json:
        raise GemmaJaxError("--top-logprobs has no place in plain text. Add --json.")
    _run_prompt(args, given, prompter, escapes)
    return 0


def _run_prompt(
    args: argparse.Namespace, given: Json, prompter: Prompter, escapes: prompting.Escapes
) -> None:
    text = _read_prompt(args)
    escapes.hint(text)
    prompt = prompter.prompt_of_text(text)
    streamed = not args.json and args.num_return is None and args.num_beams in (None, 1)
    model = prompting.load_and_compile(args, given, prompter, prompt, streamed)
    given = prompting.with_draft(given, args)
    options = options_for(model, given)
    ids = prompter.encode(model, prompt, options)
    if args.show_tokens:
        _show_tokens(model, ids)
    if streamed:
        prompting.print_stream(model.stream(ids, **given), options)
        return
    result = model.generate(ids, **given)
    completions = result if isinstance(result, list) else [result]
    prompting.print_completions(completions, options, args.json)


def _run_file(
    args: argparse.Namespace, given: Json, prompter: Prompter, escapes: prompting.Escapes
) -> int:
    running = ListOptions.of(flags.given(args, ListOptions))
    columns = prompter.layout.slots if prompter.layout else set()
    files = open_batch(args.prompts, args.output, columns, args.overwrite)
    model = flags.load_model(args)
    tokens_to_show = args.show_tokens

    def on_resume(rows: int) -> None:
        note(f"Resuming {files.output}, which has {counted(rows, 'row')} already.")
        if files.legacy:
            note("An earlier release began it, so it is finished by that release's rules.")

    def on_row(row: BatchRow) -> None:
        nonlocal tokens_to_show
        if row.record.plain and row.record.fields:
            escapes.hint(row.record.fields["text"])
        if tokens_to_show and row.request:
            _show_tokens(model, row.request.prompt)
            tokens_to_show = False

    tally = run_batch(
        model,
        files,
        prompting.with_draft(given, args),
        prompter,
        row_options=args.row_options,
        batch_size=running.batch_size,
        progress=running.progress,
        draft_name=args.draft,
        spell=flags.spelling(args),
        on_resume=on_resume,
        on_row=on_row,
        on_note=lambda message: note(f"{files.source}: {message}"),
    )
    for message in tally.first_errors:
        note(f"{files.source}, {message}")
    if tally.cut:
        note(f"The limit of --max-new-tokens cut the reply of {counted(tally.cut, 'row')}.")
    where = f" in {files.output}" if files.output else ""
    note(f"{counted(tally.rows, 'row')}{where}, {tally.errors:,} with an error.")
    return 1 if tally.errors else 0


def _read_prompt(args: argparse.Namespace) -> str:
    if args.prompt not in (None, "-"):
        return args.prompt
    if args.prompt is None and args.prompt_file is None and sys.stdin.isatty():
        raise GemmaJaxError('There is no prompt. Give one: gemma-jax generate "one, two, three,"')
    with open_text(args.prompt_file or "-") as file:
        text = file.read(MAX_CHARACTERS)
    if len(text) == MAX_CHARACTERS:
        raise GemmaJaxError(f"The prompt is over the limit of {MAX_CHARACTERS:,} characters.")
    return text.removesuffix("\n")  # Editors and `echo` add one.


def _show_tokens(model: Model, ids: list[int]) -> None:
    lines = [f"The model gets {counted(len(ids), 'token')}:"]
    for token in ids:
        piece = model.tokenizer.piece(token) if model.tokenizer else ""
        lines.append(f"{token:>8}  {json.dumps(piece, ensure_ascii=False)}")
    note("\n".join(lines))
