"""Options declared once, as the fields of a frozen dataclass that gives their checks and flags."""

import dataclasses
import difflib
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from gemma_jax.errors import GemmaJaxError, Option, listed, real_number, whole_number

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class OptionSpec:
    """What one option takes. A default of None means that it may be left unset."""

    default: object
    # int, float, bool or str. `object` is text in a flag, and is checked where it is used.
    kind: type
    help: str
    low: float = 0
    high: float = math.inf
    above_zero: bool = False  # For a float. An int says low=1.
    choices: tuple[str, ...] = ()
    repeatable: bool = False  # Its flag may be given several times, and makes a list.
    metavar: str | None = None

    def checked(self, name: str, value: object) -> object:
        """`value` as a plain Python value, or an error that names the option."""
        if self.kind is object or (value is None and self.default is None):
            return value
        if self.kind is int:
            return whole_number(Option(name), value, int(self.low), self.high)
        if self.kind is float:
            number = real_number(Option(name), value, self.low, self.high)
            if self.above_zero and number == 0:
                raise GemmaJaxError(Option(name), " must be above 0.")
            return number
        if self.kind is bool:
            if not isinstance(value, bool | np.bool_):
                raise GemmaJaxError(Option(name), f" must be True or False, not {value!r}.")
            return bool(value)
        if not isinstance(value, str) or (self.choices and value not in self.choices):
            wanted = f"one of {', '.join(self.choices)}" if self.choices else "a string"
            raise GemmaJaxError(Option(name), f" must be {wanted}, not {value!r}.")
        return str(value)


def option(default: object, kind: type, help: str, **details: Any) -> Any:
    """A field of an `OptionTable`. `details` are the other fields of `OptionSpec`."""
    spec = OptionSpec(default, kind, help, **details)
    return dataclasses.field(default=default, metadata={"spec": spec})


@dataclass(frozen=True, kw_only=True)
class OptionTable:
    """Options that have been checked. A subclass adds the checks that span several of them."""

    # For names that people know from other libraries: our name, or else a sentence of advice.
    RENAMED: ClassVar[Mapping[str, str]] = {}
    ADVICE: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def specs(cls) -> dict[str, OptionSpec]:
        return {field.name: field.metadata["spec"] for field in dataclasses.fields(cls)}

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        """Check a user's options. An unknown name is refused with a hint."""
        known = cls.specs()
        for name in given:
            if name not in known:
                raise GemmaJaxError(f"There is no option {name}. ", *cls._hint(name))
        return cls(**given)

    def __post_init__(self) -> None:
        for name, spec in self.specs().items():
            object.__setattr__(self, name, spec.checked(name, getattr(self, name)))

    def keywords(self) -> dict[str, Any]:
        """Every option, as keyword arguments. Unlike `dataclasses.asdict`, this copies no value."""
        return {name: getattr(self, name) for name in self.specs()}

    @classmethod
    def _hint(cls, name: str) -> list[str | Option]:
        if name in cls.ADVICE:
            return [cls.ADVICE[name]]
        if name in cls.RENAMED:
            return ["Did you mean ", Option(cls.RENAMED[name]), "?"]
        if close := difflib.get_close_matches(name, cls.specs(), 1):
            return ["Did you mean ", Option(close[0]), "?"]
        return ["There are: ", *listed(cls.specs(), ", "), "."]


def shows_options(
    table: type[OptionTable], without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """For a function that takes `table` as `**options`: show each to `help()` and to completion.

    They join its signature, and take the place of the line `{options}` in its docstring.
    """
    specs = {name: spec for name, spec in table.specs().items() if name not in without}

    def described(line: re.Match[str]) -> str:
        indent = line[1]
        wrapper = textwrap.TextWrapper(
            100, initial_indent=indent, subsequent_indent=indent + "    "
        )
        helps = {name: spec.help[0].upper() + spec.help[1:] for name, spec in specs.items()}
        return "\n".join(wrapper.fill(f"{name}: {help}.") for name, help in helps.items())

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=spec.default)
            for name, spec in specs.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=named + options)
        function.__doc__ = re.sub(r"( *)\{options\}", described, function.__doc__ or "")
        return function

    return decorate
