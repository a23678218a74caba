"""Convert a checkpoint, merging any adapters, and read the result back.

The source's format is found from its content: Hugging Face, PEFT, bitsandbytes, GPTQ, GGUF,
PyTorch or Orbax. The model is never loaded whole.
"""

import argparse
import shlex

from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.checkpoints.save import FORMATS
from gemma_jax.cli import flags
from gemma_jax.cli.console import note
from gemma_jax.conversion import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a folder, a file, a hub name, or a gs:// or kaggle:// name",
    )
    parser.add_argument("output", metavar="OUT", help="the folder or the .gguf file to write")
    parser.add_argument(
        "--format", choices=FORMATS, help="to write (default: gguf for a .gguf name, else orbax)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in OUT")
    parser.add_argument(
        "--text-only",
        action="store_true",
        help="leave out the vision and audio towers, which the hf format otherwise keeps",
    )
    flags.add_flags(parser, SourceOptions)
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        help="to write (auto: the narrowest that loses nothing); float16 is for GGUF",
    )
    parser.add_argument(
        "--quantize", metavar="KIND", help="int8 or int4; in GGUF these are q8_0 and q4_0"
    )
    parser.add_argument(
        "--calibrate", metavar="FILE", help="texts on which to calibrate int4 or q4_0, for accuracy"
    )


def run(args: argparse.Namespace) -> None:
    options = flags.given(args, SourceOptions, PlacementOptions)
    convert(
        args.source,
        args.output,
        format=args.format,
        calibrate=args.calibrate,
        text_only=args.text_only,
        overwrite=args.overwrite,
        **options,
    )
    command = ["gemma-jax", "verify", args.source, args.output]
    for name, given in flags.given(args, SourceOptions).items():
        values = given if isinstance(given, list) else [given]
        for value in values:
            command += [flags.flag_of(name), value]
    note(f"Wrote {args.output} and read it back. To compare it with its source:")
    note(f"  {shlex.join(command)}")
