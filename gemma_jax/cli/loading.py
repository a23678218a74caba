"""The flags that every verb with a model has: loading it, and joining the other hosts."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from gemma_jax import processes
from gemma_jax.api.load import load, load_in_steps
from gemma_jax.api.model import Model
from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.api.precompile import FirstCall, precompiling
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.peft.merge import open_adapter
from gemma_jax.cli import flags
from gemma_jax.cli.console import note
from gemma_jax.errors import GemmaJaxError
from gemma_jax.option_table import OptionTable, option
from gemma_jax.text.messages import Json

_LOOPBACK = ("127.", "localhost:", "[::1]:")
DEMO_NOTICE = (
    "Using the demo model, a tiny Gemma 2 that only counts in words. For a real one, pass "
    "--model google/gemma-2-2b-it (after `hf auth login`), a folder or a file."
)


def add_model_flags(
    parser: argparse.ArgumentParser,
    about: str = "a folder, a file, a hub name, gs:// or kaggle:// (demo)",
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

    `unmerged` keeps its adapter unmerged, for training. `loras` are adapters to be added later.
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

    with compiling:
        opening = flags.given(args, SourceOptions)
        before_reading = compile_ahead if first_call else None
        return load_in_steps(source, before_reading, unmerged=unmerged, **placement, **opening)


def _shared_quantize(loras: Sequence[str]) -> str | None:
    """The quantisation that all were trained on. If they differ, the user must choose."""
    modes = {(open_adapter(path).base_precision or Precision()).quantize for path in loras}
    mode = modes.pop() if len(modes) == 1 else None
    if mode:
        note(f"The base is held in {mode}, as it was when its adapters were trained.")
    return mode


def with_draft(options: Json, args: argparse.Namespace) -> Json:
    """`options` with a model in place of a draft's name. It is placed as the main model is."""
    if args.draft in (None, "prompt"):
        return options
    return options | {"draft": load(args.draft, **flags.given(args, PlacementOptions))}


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(OptionTable):
    distributed: bool = option(False, bool, "join the other hosts of a TPU slice")
    coordinator: str | None = option(
        None, str, "outside a TPU slice: the address of process 0", metavar="HOST:PORT"
    )
    num_processes: int | None = option(
        None, int, "with --coordinator: how many run", low=1, high=2**31 - 1
    )
    process_id: int | None = option(None, int, "with --coordinator: this one, from 0", metavar="I")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinator is None and self.num_processes is None and self.process_id is None:
            return
        if self.coordinator is None or self.num_processes is None or self.process_id is None:
            raise GemmaJaxError("--coordinator, --num-processes and --process-id go together.")
        if self.process_id >= self.num_processes:
            raise GemmaJaxError(f"--process-id counts from 0 to below {self.num_processes}.")


def join_cluster(args: argparse.Namespace) -> bool:
    """Start `jax.distributed` if the flags ask for it. Returns whether this process prints."""
    typed = flags.given(args, ClusterOptions)
    if not typed:
        return True
    cluster = ClusterOptions.of(typed)
    # JAX would listen on every interface, even for processes that all run on this machine.
    local = (cluster.coordinator or "").startswith(_LOOPBACK)
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            coordinator_bind_address=cluster.coordinator if local else None,
        )
    except (ValueError, RuntimeError) as error:
        raise GemmaJaxError(
            f"Can't join the other processes ({error!s:.200}). Outside a TPU slice or a cluster "
            "that JAX knows, pass --coordinator, --num-processes and --process-id."
        ) from error
    if args.mesh is None and processes.several():
        args.mesh = "auto"
    return processes.is_leader()
