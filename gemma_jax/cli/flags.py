"""The flags that verbs share: those of an options table, of the model, and of several hosts."""

import argparse
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gemma_jax import processes
from gemma_jax.api.load import load_in_steps
from gemma_jax.api.model import Model
from gemma_jax.api.options import PlacementOptions, SourceOptions
from gemma_jax.checkpoints.peft.config import Precision
from gemma_jax.checkpoints.peft.merge import open_adapter
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.option_table import OptionSpec, OptionTable, option
from gemma_jax.progress import note

_METAVARS: dict[type, str] = {int: "N", float: "X"}

_LOOPBACK = ("127.", "localhost:", "[::1]:")
DEMO_NOTICE = (
    "Using the demo model, a tiny Gemma 2 that only counts in words. For a real one, pass "
    "--model google/gemma-2-2b-it (after `hf auth login`), a folder or a file."
)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    group: argparse._ActionsContainer,
    table: type[OptionTable],
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    helps: Mapping[str, str] | None = None,
) -> None:
    """A flag for each option. `helps` has the help of any that means more in this verb."""
    for name, spec in table.specs().items():
        if name not in without and (only is None or name in only):
            about = (helps or {}).get(name) or _help(spec)
            group.add_argument(flag_of(name), default=None, help=about, **_parsing(spec))


def given(args: argparse.Namespace, *tables: type[OptionTable]) -> dict[str, Any]:
    """The options that were typed. Flags have no defaults, so the library's always apply."""
    values = {name: getattr(args, name, None) for table in tables for name in table.specs()}
    return {name: value for name, value in values.items() if value is not None}


def spelling(args: argparse.Namespace) -> Callable[[Option], str]:
    """How this verb's messages write an option: `top_k=5` as `--top-k 5`, if it has that flag."""

    def spell(option: Option) -> str:
        if option.name not in args:
            return str(option)
        if option.value is None or option.value is True:
            return flag_of(option.name)
        if option.value is False:
            return flag_of(f"no_{option.name}")
        return f"{flag_of(option.name)} {shlex.quote(str(option.value))}"

    return spell


def _parsing(spec: OptionSpec) -> dict[str, Any]:
    if spec.kind is bool:
        return {"action": "store_true" if spec.default is False else argparse.BooleanOptionalAction}
    return {
        "action": "append" if spec.repeatable else "store",
        "type": str if spec.kind is object else spec.kind,
        "choices": spec.choices or None,
        "metavar": spec.metavar or _METAVARS.get(spec.kind),
    }


def _help(spec: OptionSpec) -> str:
    if spec.repeatable:
        return f"{spec.help}; repeatable"
    if spec.kind is bool or spec.default is None:
        return spec.help
    return f"{spec.help} (default: {spec.default})"


def add_model_flags(
    parser: argparse.ArgumentParser,
    about: str = "a folder, a file, a hub name, gs:// or kaggle:// (demo)",
) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", metavar="M", help=about)
    add_flags(group, SourceOptions)
    add_flags(group, PlacementOptions)
    hosts = parser.add_argument_group("several hosts (run the same command on each)")
    add_flags(hosts, ClusterOptions)


def load_model(
    args: argparse.Namespace,
    before_reading: Callable[[Model], object] | None = None,
    *,
    unmerged: bool = False,
    loras: Sequence[str] = (),
) -> Model:
    """`load_in_steps` for the model's flags. `loras` are adapters to be added later."""
    if args.model is None:
        note(DEMO_NOTICE)
    source = "demo" if args.model is None else args.model
    typed = given(args, PlacementOptions)
    if loras and not args.quantize:
        typed["quantize"] = _shared_quantize(loras)
    placement = PlacementOptions.of(typed)
    return load_in_steps(source, placement, before_reading, unmerged, **given(args, SourceOptions))


def _shared_quantize(loras: Sequence[str]) -> str | None:
    """The quantisation that all were trained on. If they differ, the user must choose."""
    modes = {(open_adapter(path).base_precision or Precision()).quantize for path in loras}
    mode = modes.pop() if len(modes) == 1 else None
    if mode:
        note(f"The base is held in {mode}, as it was when its adapters were trained.")
    return mode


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
    typed = given(args, ClusterOptions)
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
