"""`Model.embed`: texts to ids, and ids to unit vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gemma_jax import processes
from gemma_jax.api.loaded import LoadedModel, as_ids, is_conversation, split_prompts, tokenizer_of
from gemma_jax.checkpoints.hf.sentence_transformers import EmbeddingSettings
from gemma_jax.engine.embedding import vectors
from gemma_jax.errors import ContextLengthError, GemmaJaxError, NonFiniteError, Option, whole_number
from gemma_jax.option_table import OptionTable, option
from gemma_jax.progress import progress_bar

_MAX_CHARACTERS_PER_TOKEN = 32  # Text has about 4.


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions(OptionTable):
    task: str | None = option(None, str, "the prompt that goes before each text, such as query")
    dimensions: int | None = option(None, int, "keep only this many leading dimensions", low=1)
    truncate: bool = option(False, bool, "truncate a text that is too long, instead of refusing it")


class Embedder:
    """An embedding model with one set of options, which have been checked against it."""

    def __init__(self, model: LoadedModel, options: EmbeddingOptions) -> None:
        config, settings = model.config, model.embedding_settings
        if config.embedding_size is None:
            raise GemmaJaxError(
                f"{model.name} generates text, and gives no embeddings. Use an embedding model, "
                "such as google/embeddinggemma-2."
            )
        if model.edits:
            raise GemmaJaxError("embed doesn't apply edits. For edited activations, use gj.trace.")
        self._model, self._options = model, options
        self._prefix = _prefix(settings, settings.task if options.task is None else options.task)
        default = min(settings.dimensions or config.embedding_size, config.embedding_size)
        self.dimensions = whole_number(
            Option("dimensions"), options.dimensions or default, 1, config.embedding_size
        )
        self.max_tokens = min(settings.max_tokens or config.context_length, config.context_length)
        self.truncated_texts = 0  # How many texts `truncate` has shortened.

    def encode(self, text: object, subject: str = "The text") -> list[int]:
        """A text's ids, with its prefix, BOS and EOS. Ids are taken as they are."""
        ids = self._text_ids(text) if isinstance(text, str) else self._given_ids(text, subject)
        if len(ids) <= self.max_tokens:
            return ids
        if not self._options.truncate:
            raise ContextLengthError(
                f"{subject} is longer than this model's limit of {self.max_tokens:,} tokens. "
                "Split it, or pass ",
                Option("truncate", True),
                " to embed only its start.",
            )
        self.truncated_texts += 1
        tokenizer = self._model.tokenizer
        end = ids[-1:] if tokenizer and ids[-1] == tokenizer.eos_id else []
        return ids[: self.max_tokens - len(end)] + end

    def embed(self, given: object, progress: bool) -> np.ndarray:
        texts, many = split_prompts(given)
        subjects = (f"Text {index}" if many else "The text" for index in range(len(texts)))
        ids = list(map(self.encode, texts, subjects))
        shown = progress and processes.is_leader()
        with progress_bar(total=len(ids), shown=shown, unit="text") as bar:
            embeddings = self.vectors(ids, bar.update)
        return embeddings if many else embeddings[0]

    def vectors(
        self, texts: Sequence[Sequence[int]], advance: Callable[[int], object]
    ) -> np.ndarray:
        """Embed encoded texts. `advance` gets the size of each batch, and can raise to stop."""
        model = self._model
        embeddings = np.empty((len(texts), self.dimensions), np.float32)
        for indices, rows in vectors(model.config, model.params, model.target, texts):
            embeddings[indices] = self.normalized(rows)
            advance(len(indices))
        return embeddings

    def normalized(self, rows: np.ndarray) -> np.ndarray:
        """The model's vectors, truncated to `dimensions` and normalised."""
        rows = rows[:, : self.dimensions]
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        if not (np.isfinite(norms) & (norms > 0)).all():
            raise NonFiniteError(
                "The model gave a vector that is zero or not finite. Its weights are damaged; "
                "load them again from their source."
            )
        return rows / norms

    def _text_ids(self, text: str) -> list[int]:
        tokenizer = tokenizer_of(self._model, "Text")
        # A huge text would take long to refuse or to cut, so its beginning is encoded first.
        head = text[: _MAX_CHARACTERS_PER_TOKEN * self.max_tokens]
        pieces = tokenizer.encode_literal(self._prefix + head)
        if head != text and len(pieces) < 2 * self.max_tokens:
            pieces = tokenizer.encode_literal(self._prefix + text)
        ids = [tokenizer.bos_id, *pieces, tokenizer.eos_id]
        return as_ids(self._model.config, [token for token in ids if token is not None])

    def _given_ids(self, given: object, subject: str) -> list[int]:
        if is_conversation(given) or not isinstance(given, list | tuple | np.ndarray):
            raise GemmaJaxError(
                f"{subject} must be a string or a list of token ids, not {given!r:.80}. Pass "
                "several texts as a list."
            )
        if self._options.task is not None:
            raise GemmaJaxError(
                "Ids are embedded as they are, with no prefix. Leave out ",
                Option("task"),
                ", or pass text.",
            )
        if not (ids := as_ids(self._model.config, given)):
            raise GemmaJaxError(f"{subject} has no token. Give at least one.")
        return ids


def _prefix(settings: EmbeddingSettings, task: str | None) -> str:
    if task is None:
        return ""
    if task in settings.prefixes:
        return settings.prefixes[task]
    known = f"Its tasks are: {', '.join(settings.prefixes)}."
    none = "It came with no config_sentence_transformers.json; put the prefix in the text."
    raise GemmaJaxError(
        "This model has no ", Option("task", task), f". {known if settings.prefixes else none}"
    )
