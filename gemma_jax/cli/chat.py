"""Talk with a model in the terminal.

With its input piped, each line is a message and the replies go to standard output.
After a reply that calls tools, the next messages are their results, one for each call.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from gemma_jax import processes
from gemma_jax.api.chat import Chat
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.options import GenerationOptions
from gemma_jax.batch.prompts import Prompter
from gemma_jax.cli import flags, prompting
from gemma_jax.data.readers import open_text
from gemma_jax.errors import GemmaJaxError, counted
from gemma_jax.progress import note
from gemma_jax.text.messages import Json

_HELP = """\
  /undo    forget the last exchange      Ctrl-C   stop a reply
  /reset   forget them all               Ctrl-D   leave, as does /exit
  End a line with \\ to go on in the next one."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    prompting.add_escapes_flag(parser)
    flags.add_model_flags(parser)
    group = parser.add_argument_group("generation")
    without = ("num_return", "top_logprobs")
    flags.add_flags(group, GenerationOptions, without=without, helps=prompting.FILE_HELPS)


def run(args: argparse.Namespace) -> None:
    if processes.several():
        raise GemmaJaxError("A chat has one keyboard, so one process. Use `generate --chat`.")
    escapes = prompting.apply_escapes(args)
    given = prompting.given_options(args)
    prompter = Prompter(chat=True, system=args.system)
    # The message isn't known yet, but any short one needs the same programs.
    model = prompting.load_and_compile(args, given, prompter, "Hello", streamed=True)
    given = prompting.with_draft(given, args)
    options = options_for(model, given)
    chat = model.chat(system=args.system)
    system_messages = len(chat.messages)
    interactive = sys.stdin.isatty()
    if interactive:
        note(f"Chatting with {model.name}. Type /help for help, and Ctrl-D to leave.")
    for text in _typed_messages() if interactive else _piped_messages():
        command = text.strip()
        looks_like_command = command.startswith("/") and command[1:].isalpha()
        if command in ("/exit", "/quit"):
            break
        if command == "/reset":
            _forget(chat, kept=system_messages)
        elif command == "/undo":
            user_turns = [i for i, each in enumerate(chat.messages) if each["role"] == "user"]
            _forget(chat, kept=max(user_turns, default=system_messages))
        elif command == "/help" or (interactive and looks_like_command):
            note(_HELP)
        elif command and not interactive:
            _reply(chat, escapes.apply(text), given, options)
        elif command:
            try:
                _reply(chat, escapes.apply(text), given, options)
            except KeyboardInterrupt:
                note(" [stopped]")
            except GemmaJaxError as error:
                note(f"error: {error.spelled(flags.spelling(args))}\n{_HELP}")


def _forget(chat: Chat, kept: int) -> None:
    note(f"Forgot {counted(len(chat.messages) - kept, 'message')}.")
    del chat.messages[kept:]


def _reply(chat: Chat, text: str, given: Json, options: GenerationOptions) -> None:
    message = {"role": "user", "content": text}
    waiting = _waiting_calls(chat)
    if waiting:
        message = {"role": "tool", "tool_call_id": waiting[0]["id"], "content": text}
    if len(waiting) > 1:
        chat.messages.append(message)
    elif options.num_beams > 1:
        prompting.print_completions([chat.send(message, **given)], options)
    else:
        prompting.print_stream(chat.stream(message, **given), options)
    if waiting := _waiting_calls(chat):
        note(f"The next message is the result of {waiting[0]['function']['name']}.")


def _waiting_calls(chat: Chat) -> list[Json]:
    """The tool calls of the last reply that have no result yet."""
    for results, message in enumerate(reversed(chat.messages)):
        if message["role"] != "tool":
            return message.get("tool_calls", [])[results:]
    return []


def _piped_messages() -> Iterator[str]:
    with open_text("-") as file:
        yield from (line.removesuffix("\n") for line in file)


def _typed_messages() -> Iterator[str]:
    """Ctrl-C drops the message being typed, with its earlier lines."""
    with contextlib.suppress(ImportError):
        import readline  # Gives `input` editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
    while True:
        try:
            note("")
            text = _input(">>> ")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + _input("... ")
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit leaves.")
        except EOFError:
            note("")
            return
        else:
            yield text


def _input(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
