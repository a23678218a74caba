"""Our exceptions and our warning, and the checks of plain numbers."""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_INTERNAL = ("gemma_jax.", "contextlib", "functools")


@dataclass(frozen=True)
class Option:
    """An option that a message mentions. Python and the command line each spell it their way."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class GemmaJaxError(Exception):
    """The base of every error that gemma-jax raises. Its message names the cause and the way out.

    Bad input raises this class itself, unless a subclass fits.

    Args:
        *args: The parts of the message: text, each option that it mentions, and any error that it
            quotes.

    Example:
        >>> try:
        ...     gj.load("demo").generate("one", top_k=0)
        ... except gj.GemmaJaxError as error:
        ...     print(error)
        top_k must be a whole number of at least 1, not 0.
    """

    def __str__(self) -> str:
        return self.spelled(str)

    def spelled(self, spell: Callable[[Option], str]) -> str:
        """The message, with each option written by `spell`, for example as a flag."""

        def text(part: object) -> str:
            if isinstance(part, GemmaJaxError):
                return part.spelled(spell)
            return spell(part) if isinstance(part, Option) else str(part)

        return "".join(map(text, self.args))

    def option_names(self) -> Iterator[str]:
        """The name of each option that the message mentions, in order."""
        for part in self.args:
            if isinstance(part, GemmaJaxError):
                yield from part.option_names()
            elif isinstance(part, Option):
                yield part.name


class ContextLengthError(GemmaJaxError):
    """A prompt, with the tokens that it asks for, is longer than the model's context.

    Example:
        >>> try:
        ...     gj.load("demo").generate("one", max_new_tokens=5000)
        ... except gj.ContextLengthError:
        ...     print("Too long.")
        Too long.
    """


class CancelledError(GemmaJaxError):
    """The result of a request was asked for after `Request.cancel`.

    Example:
        >>> with gj.Engine(gj.load("demo")) as engine:
        ...     request = engine.submit("one", max_new_tokens=4000, ignore_eos=True)
        ...     request.cancel()
        >>> isinstance(request.error, gj.CancelledError)
        True
    """


class EngineError(GemmaJaxError):
    """An `Engine` was closed or failed, through no fault of the request. A failure is the cause.

    Example:
        >>> engine = gj.Engine(gj.load("demo"))
        >>> engine.close()
        >>> try:
        ...     engine.submit("one")
        ... except gj.EngineError as error:
        ...     print(error)
        This engine has been closed. Make another.
    """


class NonFiniteError(GemmaJaxError):
    """The model computed NaN or infinity, because its weights are damaged or training diverged.

    Example:
        >>> model = gj.load("demo")
        >>> damaged = model.replace(params=jax.tree.map(lambda x: x * float("nan"), model.params))
        >>> try:
        ...     damaged.generate("one")
        ... except gj.NonFiniteError:
        ...     print("Damaged.")
        Damaged.
    """


class GemmaJaxWarning(UserWarning):
    """The category of every warning from gemma-jax. A warning means right, but surprising.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=gj.GemmaJaxWarning):
        ...     model = gj.load("demo")
    """


def warn(message: str) -> None:
    """Issue a `GemmaJaxWarning` that points at the user's own line, however deep the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GemmaJaxWarning, stacklevel=level)


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str], separator: str) -> list[str | Option]:
    """The parts of a message that lists some options."""
    parts: list[str | Option] = []
    for name in names:
        parts += [separator, Option(name)]
    return parts[1:]


def whole_number(name: str | Option, value: object, minimum: int, maximum: float = math.inf) -> int:
    """`value` as an int, or an error that names it."""
    _refuse_huge(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise GemmaJaxError(name, f" must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise GemmaJaxError(name, f" can be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def real_number(
    name: str | Option, value: object, low: float = -math.inf, high: float = math.inf
) -> float:
    """`value` as a finite float between `low` and `high`, or an error that names it."""
    _refuse_huge(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise GemmaJaxError(name, f" must be a finite number, not {value!r}.")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise GemmaJaxError(name, f" must be {bounds}, not {value!r}.")
    return float(value)


def _refuse_huge(name: str | Option, value: object) -> None:
    """No float holds such a number, and Python may refuse even to print it."""
    if isinstance(value, numbers.Rational):
        try:
            float(value)
        except OverflowError:
            raise GemmaJaxError(name, " is too large: it has over 300 digits.") from None
