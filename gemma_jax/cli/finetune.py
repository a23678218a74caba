"""Train a LoRA adapter, or a whole small model, on a file of examples."""

import argparse
import functools
from pathlib import Path

from gemma_jax.cli import flags
from gemma_jax.cli.console import note
from gemma_jax.cli.loading import add_model_flags, load_model
from gemma_jax.errors import counted
from gemma_jax.train.options import TrainingOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("training")
    add_files = functools.partial(group.add_argument, action="append", metavar="FILE")
    add_files("--data", required=True, help="JSON Lines, JSON, CSV or Parquet; repeatable")
    add_files("--eval-data", help="held-out examples or prompts; repeatable")
    group.add_argument(
        "--output", required=True, metavar="DIR", help="for the result; a run stopped there resumes"
    )
    flags.add_flags(group, TrainingOptions)


def _files(names: list[str]) -> str | list[Path]:
    return names[0] if len(names) == 1 else list(map(Path, names))


def run(args: argparse.Namespace) -> None:
    from gemma_jax.train.finetune import finetune

    options = flags.given(args, TrainingOptions)
    checked = TrainingOptions.of(options)  # A slip shouldn't wait for the model to load.
    # Merged, an adapter would leave a base that the new one couldn't name. So it is trained on.
    model = load_model(args, unmerged=checked.output_format == "peft")
    held_out = _files(args.eval_data) if args.eval_data else None
    result = finetune(model, _files(args.data), output=args.output, eval_data=held_out, **options)
    note(
        f"Wrote {args.output} after {counted(len(result.losses), 'step')}. The loss went from "
        f"{result.losses[0]:.3g} to {result.losses[-1]:.3g}."
    )
