"""Train a LoRA adapter, or a whole small model, on a file of examples."""

import argparse
import dataclasses
import sys

import jax

from gemma_jax.cli.flags import add_model_flags, load_model
from gemma_jax.train.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("training")
    group.add_argument("--data", required=True, metavar="FILE", help="JSON Lines, JSON or CSV")
    group.add_argument("--eval-data", metavar="FILE", help="held-out examples or prompts")
    group.add_argument(
        "--output", required=True, metavar="DIR", help="for the result; a run stopped there resumes"
    )
    for option in dataclasses.fields(Options):
        flag, kind, text = f"--{option.name.replace('_', '-')}", *option.metadata.values()
        if kind is not bool:
            default = "" if option.default is None else f" (default: {option.default})"
            metavar = {int: "N", float: "X", str: "NAME"}[kind]
            group.add_argument(flag, type=kind, metavar=metavar, help=text + default)
        else:
            action = argparse.BooleanOptionalAction if option.default is not False else "store_true"
            group.add_argument(flag, action=action, default=None, help=text)


def run(args: argparse.Namespace) -> None:
    from gemma_jax.train.loop import finetune

    options = {option.name: getattr(args, option.name) for option in dataclasses.fields(Options)}
    Options.checked(**options)  # A slip shouldn't wait for the model to load.
    model = load_model(args)
    result = finetune(model, args.data, output=args.output, eval_data=args.eval_data, **options)
    if jax.process_index() == 0:
        print(
            f"Wrote {args.output} after {len(result.losses):,} steps. The loss went from "
            f"{result.losses[0]:.3g} to {result.losses[-1]:.3g}.",
            file=sys.stderr,
        )
