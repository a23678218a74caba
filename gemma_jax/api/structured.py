"""The options whose values have a structure. A flag or a table's cell gives each as JSON text."""

import math
from collections.abc import Mapping

from gemma_jax.errors import GemmaJaxError, Option, real_number, whole_number
from gemma_jax.text.schemas import check_size, from_json
from gemma_jax.text.tokenizer import checked_text

_LARGEST_BIAS = 1e30  # Times the largest penalty, it is still a float32.


def stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = stop if isinstance(stop, list | tuple | set | frozenset) else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise GemmaJaxError(
            Option("stop"), f" must be a non-empty string or a list of them, not {stop!r:.80}."
        )
    return tuple(map(str, strings))


def biases(given: object) -> dict[int, float] | None:
    given = from_json("logit_bias", given)
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise GemmaJaxError(
            Option("logit_bias"),
            f' must map token ids to numbers, such as {{"42": -1.5}}, not {given!r:.80}.',
        )
    try:
        return {_token_id(token): _bias(bias) for token, bias in given.items()} or None
    except GemmaJaxError as error:
        raise GemmaJaxError("In ", Option("logit_bias"), ", ", error) from None


def regex_text(given: str | None) -> str | None:
    if given is not None:
        check_size("regex", checked_text(given))
    return given


def choice_texts(given: object) -> tuple[str, ...] | None:
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = from_json("choices", given)
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not given or not all(map(_is_text, given)):
        raise GemmaJaxError(
            Option("choices"), f" must be a list of non-empty strings, not {given!r:.80}."
        )
    check_size("choices", checked_text("".join(given)))
    return tuple(map(str, given))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _token_id(token: object) -> int:
    if isinstance(token, str) and token.isdecimal() and len(token) < 20:  # JSON's keys are text.
        return int(token)
    return whole_number("a token id", token, 0)


def _bias(bias: object) -> float:
    if bias == -math.inf:
        return -_LARGEST_BIAS
    return real_number("a bias", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
