"""From one row of data, in any of the usual shapes, to token ids and which of them to learn."""

import numpy as np

from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.data.marked import Segments, Tokens
from gemma_jax.data.rows import Continuation, Conversation, Row
from gemma_jax.train.learned import Example, continuation_example, conversation_example


def to_example(model: Model, row: Row, control_tokens: bool, legacy: bool = False) -> Example:
    if isinstance(row, Continuation):
        return continuation_example(
            model,
            row.prompt,
            row.completion,
            literal=0 if legacy else row.literal,
            control_tokens=control_tokens or legacy,
        )
    if isinstance(row, Conversation):
        return conversation_example(
            model,
            row.messages,
            tools=row.tools,
            first=row.first,
            control_tokens=control_tokens,
            legacy=legacy,
        )
    if isinstance(row, Segments):
        row = row.tokens(model.encode, tokenizer_of(model, "Training").encode_after)
    return _marked_example(model, row)


def _marked_example(model: Model, row: Tokens) -> Example:
    """The ids are the user's own, so no ending token is added."""
    ids = np.array(model.encode(row.ids), np.int32)
    learned = np.array(row.learned, bool)
    learned[0] = False  # Nothing comes before it.
    start = row.prompt_length
    if not learned.any():
        return Example(ids, learned, len(ids))
    answer = [token for token in ids[start:][learned[start:]] if token not in model.stop_ids]
    return Example(ids, learned, start, tokenizer_of(model, "Training").decode(answer))
