"""Options as flags: made from their table, read back and spelled in messages; and joining hosts."""

import argparse
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from gemma_jax import processes
from gemma_jax.errors import GemmaJaxError, Option
from gemma_jax.option_table import OptionSpec, OptionTable, option

_METAVARS: dict[type, str] = {int: "N", float: "X"}

_LOOPBACK = ("127.", "localhost:", "[::1]:")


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


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(OptionTable):
    distributed: bool = option(False, bool, "enough on a TPU slice")
    coordinator: str | None = option(
        None, str, "elsewhere: the address of process 0", metavar="HOST:PORT"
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


def join(args: argparse.Namespace) -> bool:
    """Start `jax.distributed` if the flags ask for it. Returns whether this process reports."""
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
