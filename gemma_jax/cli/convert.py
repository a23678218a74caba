"""Convert a checkpoint, merging any adapters, and read the result back.

The source's format is found from its content: Hugging Face, PEFT, bitsandbytes, GPTQ, GGUF,
PyTorch or Orbax. The model is never loaded whole.
"""

import argparse
import shlex

from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.checkpoints.save import FORMATS
from gemma_jax.cli import flags
from gemma_jax.conversion import convert
from gemma_jax.progress import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a folder, a file, a hub name, or a gs:// or kaggle:// name"
    add("source", metavar="SOURCE", help=about)
    add("output", metavar="OUT", help="the folder or the .gguf file to write")
    add("--format", choices=FORMATS, help="to write (default: gguf for a .gguf name, else orbax)")
    add("--overwrite", action="store_true", help="replace a checkpoint in OUT")
    about = "leave out the vision and audio towers, which the hf format otherwise keeps"
    add("--text-only", action="store_true", help=about)
    flags.add_flags(parser, SourceOptions)
    about = "to write (auto: the narrowest that loses nothing); float16 is for GGUF"
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help=about)
    add("--quantize", metavar="KIND", help="int8 or int4; in GGUF these are q8_0 and q4_0")
    about = "texts on which to calibrate int4 or q4_0, for accuracy"
    add("--calibrate", metavar="FILE", help=about)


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
