"""Check that a model is sound, or that two are the same model.

The exit status is 0 only if it is, or they are. The options of a source apply to A.
"""

import argparse
import json

from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.cli import flags
from gemma_jax.devices.diagnostics import warn_if_unseen
from gemma_jax.verification.run import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", metavar="A", help="a folder, a file or a hub name")
    add("second", metavar="B", nargs="?", help="another, in any format, to compare with")
    add("--reference", choices=("transformers",), help="let that library run B, or else A")
    add("--text", help="to run the models on, in place of the built-in sample")
    add("--json", action="store_true", help="print every figure, as one JSON object")
    flags.add_flags(parser, SourceOptions)
    helps = {"dtype": "to run A in, and to judge an adapter's rounding by (auto)"}
    flags.add_flags(parser, PlacementOptions, only=("dtype", "quantize"), helps=helps)


def run(args: argparse.Namespace) -> int:
    options = flags.given(args, SourceOptions, PlacementOptions)
    warn_if_unseen()
    report = verify(args.first, args.second, reference=args.reference, text=args.text, **options)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.sound else 1
