"""What a batch run says, once each, about the fields that it follows and those that it leaves."""

from collections.abc import Callable

from gemma_jax.data import names, turns
from gemma_jax.data.fields import Fields, UnusedFields
from gemma_jax.data.rows import Conversation

_LAST_ANSWER = "A conversation ends with an answer. That is left out, and the model writes its own."


class Notes:
    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say = say
        self._said: set[str] = set()
        self._unused = UnusedFields()

    def about_row(
        self, prompt: object, fields: Fields, own_options: list[str], not_options: list[str]
    ) -> None:
        """`not_options` are the columns that stay data though they have an option's name."""
        for name in own_options:
            self._once(f"Where a row has the field {name}, it sets that option for the row.")
        for name in not_options:
            self._once(f"The column {name} is data. To make it an option, pass --row-options.")
        if isinstance(prompt, Conversation) and any(map(turns.is_answer, prompt.messages[-1:])):
            self._once(_LAST_ANSWER)
        # No one expects a row's answer to reach the model.
        expected = (*names.ANSWERS, *not_options)
        if new := [name for name in self._unused.new_in(fields) if name not in expected]:
            self._once(f"Copied to the output, but with no effect on it: {', '.join(new):.600}.")

    def _once(self, message: str) -> None:
        if self._say and message not in self._said:
            self._said.add(message)
            self._say(message)
