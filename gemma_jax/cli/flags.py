"""Turns a table of options into flags, reads them back, and spells an option in a message."""

import argparse
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gemma_jax.errors import Option
from gemma_jax.option_table import OptionSpec, OptionTable

_METAVARS: dict[type, str] = {int: "N", float: "X"}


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
