"""The models that --model and --draft name."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from gemma_jax import processes
from gemma_jax.api.load import load, load_in_steps
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationOptions, PlacementOptions, SourceOptions
from gemma_jax.api.precompile import FirstCall, precompiling
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.peft.merge import open_adapter
from gemma_jax.cli import flags, waiting
from gemma_jax.cli.console import note
from gemma_jax.cli.flags import ClusterOptions

DEMO_NOTICE = (
    "Using the demo model, a tiny Gemma 2 that only counts in words. For a real one, pass "
    "--model google/gemma-2-2b-it (after `hf auth login`), a folder or a file."
)


def add_model_flags(
    parser: argparse.ArgumentParser, about: str = "a folder, a file or a hub name (demo)"
) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", metavar="M", help=about)
    flags.add_flags(group, SourceOptions)
    flags.add_flags(group, PlacementOptions)
    hosts = parser.add_argument_group("several hosts (run the same command on each)")
    flags.add_flags(hosts, ClusterOptions)


def load_model(
    args: argparse.Namespace,
    first_call: Callable[[Model], FirstCall] | None = None,
    *,
    unmerged: bool = False,
    loras: Sequence[str] = (),
) -> Model:
    """`first_call` gets the model without weights. Its call is compiled while they are read.

    `unmerged` keeps its adapter apart, for training. `loras` will be put on it with `with_adapter`.
    """
    if args.model is None:
        note(DEMO_NOTICE)
    source = "demo" if args.model is None else args.model
    placement = PlacementOptions.of(flags.given(args, PlacementOptions)).keywords()
    if loras and not placement["quantize"]:
        placement["quantize"] = _shared_quantize(loras)
    compiling = contextlib.ExitStack()

    def compile_ahead(abstract: Model) -> None:
        abstract.config.check_generates("This command")
        if first_call and not processes.several():
            compiling.enter_context(precompiling(abstract, first_call(abstract)))

    with compiling, waiting.loading(source):
        opening = flags.given(args, SourceOptions)
        before_reading = compile_ahead if first_call else None
        return load_in_steps(source, before_reading, unmerged=unmerged, **placement, **opening)


def _shared_quantize(loras: Sequence[str]) -> str | None:
    """That of the base which they were all trained on. If they differ, the user must choose."""
    modes = {(open_adapter(path).base_precision or Precision()).quantize for path in loras}
    mode = modes.pop() if len(modes) == 1 else None
    if mode:
        note(f"The base is held in {mode}, as it was when its adapters were trained.")
    return mode


def with_draft_loaded(options: GenerationOptions, args: argparse.Namespace) -> GenerationOptions:
    """`options` with a model in place of a draft's name. It is placed as the main model is."""
    if args.draft in (None, "prompt"):
        return options
    with waiting.loading(args.draft):
        draft = load(args.draft, **flags.given(args, PlacementOptions))
    return dataclasses.replace(options, draft=draft)
