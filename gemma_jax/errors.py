"""The one exception that bad input causes, and the checks of plain numbers that raise it."""

import math
import numbers
from typing import Any


class GemmaJaxError(Exception):
    """Bad input: the message names the cause and the way out."""


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int, or an error that names the option."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise GemmaJaxError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float between `low` and `high`, or an error that names the option."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise GemmaJaxError(f"{name} must be a finite number, not {value!r}.")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise GemmaJaxError(f"{name} must be {bounds}, not {value!r}.")
    return float(value)
