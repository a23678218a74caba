"""One example as the model will see it, to be shown before the first step."""

import itertools

from gemma_jax.errors import counted
from gemma_jax.text.tokenizer import Tokenizer
from gemma_jax.train.learned import Example

_MAX_STRETCHES = 8
_MAX_CHARACTERS = 400


def preview(tokenizer: Tokenizer, example: Example) -> str:
    """A line for each stretch of given or learned tokens, quoted so that spaces show.

    As in Python's literals, whatever could control a terminal is spelled out.
    """
    decode = tokenizer.decoder()
    pieces = [decode(token) for token in example.ids.tolist()]
    pieces[-1] += decode(None)
    lines = []
    marked = zip(example.learned.tolist(), pieces, strict=True)
    for learned, stretch in itertools.groupby(marked, key=lambda pair: pair[0]):
        text = "".join(piece for _, piece in stretch)
        lines.append(f"  {'LEARNED' if learned else 'given':<7}  {_quoted(text)}")
    if (hidden := len(lines) - _MAX_STRETCHES) > 0:
        half = _MAX_STRETCHES // 2
        lines[half:-half] = [f"  ... {hidden:,} more ..."]
    size = f"{counted(len(example.ids), 'token')}, {int(example.learned.sum()):,} learned"
    return "\n".join([f"The first example, as the model sees it ({size}):", *lines])


def _quoted(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return repr(text)
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]!r} ... {text[-half:]!r}"
