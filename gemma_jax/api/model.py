"""`Model`, the object that `load` returns: generating, scoring, embedding and saving."""

import dataclasses
import html
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, Unpack, overload

import jax
import numpy as np

from gemma_jax.api import adapters, generation
from gemma_jax.api.chat import Chat, History
from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.loaded import (
    LoadedModel,
    Prompt,
    Prompts,
    check_not_traced,
    prompt_ids,
    refuse_edits,
    split_prompts,
    tokenizer_of,
)
from gemma_jax.api.options import (
    NOT_STREAMED,
    GenerationKeywords,
    GenerationOptions,
    ListKeywords,
    ListOptions,
)
from gemma_jax.api.outputs import Completion, ReplyStream, Score
from gemma_jax.api.request import check_streamable
from gemma_jax.checkpoints.save import write_from_devices
from gemma_jax.config import ModelConfig
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.model.edits import add_edits
from gemma_jax.model.hooks import Edit
from gemma_jax.model.params import Params, check_params, parameter_count
from gemma_jax.ops.weights import stored_mode
from gemma_jax.option_table import shows_options

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Model(LoadedModel):
    """A model's weights, config and tokenizer. `load` makes one.

    It is immutable, so threads can share it. `with_adapter`, `with_edits` and `replace` return a
    new model.

    Attributes:
        config: Its `ModelConfig`.
        params: Its weights, a pytree for `forward`, `sample` and `token_logprobs`.
        tokenizer: Its `Tokenizer`. If this is None, prompts must be token ids.
        stop_ids: The end-of-sequence tokens, which end a reply.
        suppressed_ids: The tokens that the checkpoint says never to generate.
        history: A record of each adapter that was merged into it.

    Example:
        >>> model = gj.load("demo")
        >>> model.generate("one two three", max_new_tokens=2).text
        ' four five'
    """

    # To a type checker a string is also a sequence of strings, so the first match must win.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, num_return: None = None, **options: Unpack[ListKeywords]
    ) -> Completion: ...

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, num_return: int, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, num_return: None = None, **options: Unpack[ListKeywords]
    ) -> list[Completion]: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, num_return: int, **options: Unpack[ListKeywords]
    ) -> list[list[Completion]]: ...

    @overload  # An array's type doesn't say whether it is one prompt or several.
    def generate(
        self,
        prompt: np.ndarray | jax.Array,
        *,
        num_return: int | None = None,
        **options: Unpack[ListKeywords],
    ) -> Completion | list[Completion] | list[list[Completion]]: ...

    @shows_options(GenerationOptions)
    def generate(
        self,
        prompt: Prompts,
        *,
        batch_size: int | None = None,
        progress: bool = False,
        **options: object,
    ) -> Completion | list[Completion] | list[list[Completion]]:
        """Continue a prompt, or each prompt of a list with continuous batching.

        Decoding is greedy unless you pass a temperature above 0, or a filter with no temperature.
        The checkpoint's generation_config.json can change the defaults of `max_new_tokens`,
        `min_new_tokens`, `repetition_penalty`, `stop` and `logit_bias`.

        Args:
            prompt: A string, a list of token ids or a list of messages; or a list of such prompts.
                Only messages go through the chat template.
            batch_size: The most sequences that run at once. By default, the largest batch that
                fits in memory, up to 32 on a CPU and 128 on an accelerator.
            progress: Show a progress bar.
            {options}

        Returns:
            A `Completion`, or a list of `num_return` of them. A list of prompts gives a list with
            one such result for each.

        Example:
            >>> model.generate("one two three", max_new_tokens=4).text
            ' four five six seven'
            >>> model.generate([{"role": "user", "content": "What comes after twelve?"}]).text
            'thirteen.'
        """
        checked = options_for(self, options)
        batch_size = generation.default_batch_size(checked, batch_size)
        running = ListOptions(batch_size=batch_size, progress=progress)
        prompts, many = split_prompts(prompt)
        requests = generation.make_requests(self, prompts, checked)
        generation.run_all(self, requests, running)
        results = [request.completions() for request in requests]
        if checked.num_return is not None:
            return results if many else results[0]
        return [only for (only,) in results] if many else results[0][0]

    @shows_options(GenerationOptions, without=NOT_STREAMED)
    def stream(self, prompt: Prompt, **options: Unpack[GenerationKeywords]) -> ReplyStream:
        """Continue one prompt, and yield the text as it is generated.

        Args:
            prompt: A string, a list of token ids or a list of messages.
            {options}

        Example:
            >>> list(model.stream("one two three", max_new_tokens=2))
            [' four', ' five']
        """
        tokenizer_of(self, "Streaming")
        checked = options_for(self, options)
        check_streamable(checked)
        (request,) = generation.make_requests(self, [prompt], checked, streamed=True)
        core = generation.core_for(self, [request], batch_size=1)
        request.start(core)
        return request.stream(core.run_until)

    def chat(self, system: str | None = None, messages: History | None = ()) -> Chat:
        """Start a conversation in the checkpoint's chat format, which reuses its KV cache.

        Args:
            system: A system prompt.
            messages: Earlier messages to continue from, each with a "role" and a "content".

        Example:
            >>> model.chat().send("What comes after twelve?").text
            'thirteen.'
        """
        self.config.check_generates("A chat")
        return Chat(self, system, messages)

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        continuation: Prompt,
        *,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> Score: ...

    @overload
    def score(
        self,
        prompt: Prompts,
        continuation: Prompts,
        *,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> list[Score]: ...

    def score(
        self,
        prompt: Prompts,
        continuation: Prompts,
        *,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> Score | list[Score]:
        """Compute the log-probability of a continuation, given a prompt.

        Two lists are scored pair by pair, and a single prompt or continuation is scored against
        each item of a list. Either gives a list of `Score`.

        Args:
            prompt: A string, a list of token ids or a list of messages; or a list of such prompts.
            continuation: A string or a list of token ids; or a list of such continuations.
            batch_size: The most sequences that run at once, as in `generate`.
            progress: Show a progress bar.

        Example:
            >>> right, wrong = model.score("one two three", [" four", " nine"])
            >>> right.is_greedy, right.logprob > wrong.logprob
            (True, True)
        """
        running = ListOptions(batch_size=batch_size, progress=progress)
        pairs, many = generation.paired(self, prompt, continuation)
        scores = generation.score_pairs(self, pairs, running)
        return scores if many else scores[0]

    def perplexity(self, text: Prompt) -> float:
        """Compute the perplexity of every token but the first, which is usually BOS.

        A text longer than the context is scored in consecutive windows that each start with BOS.

        Args:
            text: A string, a list of token ids or a list of messages.

        Example:
            >>> model.perplexity("one two three four") < model.perplexity("one nine three two")
            True
        """
        ids = self.encode(text)
        if len(ids) < 2:
            raise GemmaJaxError("Perplexity needs a token to predict. Give a longer text.")
        # A window fills every call by itself, so more rows would only take memory.
        one_row = ListOptions(batch_size=1, progress=False)
        scores = generation.score_pairs(self, generation.windows(self, ids), one_row)
        total = sum(score.logprob for score in scores)
        return math.exp(min(-total / (len(ids) - 1), 700))  # Any larger exponent overflows.

    def embed(
        self,
        texts: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        task: str | None = None,
        dimensions: int | None = None,
        *,
        truncate: bool = False,
        progress: bool = False,
    ) -> np.ndarray:
        """Embed texts as unit vectors. This needs an embedding model.

        Args:
            texts: A string or a list of token ids; or a list of such texts.
            task: The name of one of the checkpoint's prompts, such as "query" or "document". That
                prompt goes before each text.
            dimensions: Keep only this many leading dimensions, normalised again.
            truncate: Truncate a text that is too long, instead of refusing it.
            progress: Show a progress bar.

        Returns:
            A float32 NumPy array of shape [texts, dimensions], or [dimensions] for one text.

        Example:
            >>> embedder = gj.load("google/embeddinggemma-2")  # doctest: +SKIP
            >>> embedder.embed(["Mars is red.", "Venus is hot."]).shape  # doctest: +SKIP
            (2, 768)
        """
        options = EmbeddingOptions(task=task, dimensions=dimensions, truncate=truncate)
        check_not_traced(self)
        return Embedder(self, options).embed(texts, ListOptions(progress=progress).progress)

    @shows_options(GenerationOptions, without=["num_return"])
    def check(
        self,
        prompt: Prompts,
        *,
        num_return: int | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> None:
        """Raise the error that `generate` would raise for these arguments, without computing.

        Args:
            prompt: One prompt or a list of them, as in `generate`.
            num_return: The number of samples or beams to return for each prompt.
            batch_size: The most sequences that run at once.
            progress: Accepted so that the arguments of `generate` can be passed as they are.
            {options}

        Example:
            >>> model.check("one two three", top_k=0)
            Traceback (most recent call last):
            gemma_jax.errors.GemmaJaxError: top_k must be a whole number of at least 1, not 0.
        """
        checked = options_for(self, {"num_return": num_return, **options})
        running = ListOptions(batch_size=batch_size, progress=progress)
        requests = generation.make_requests(self, split_prompts(prompt)[0], checked)
        generation.core_for(self, requests, running.batch_size)

    def pad(self, prompts: Prompts) -> tuple[np.ndarray, np.ndarray]:
        """Encode prompts as one batch, padded on the left, for `forward` and `sample`.

        Args:
            prompts: A list of prompts, each a string, a list of token ids or a list of messages.
                A single prompt gives a batch of one.

        Returns:
            The int32 tokens and a bool mask that is true for real tokens, both [batch, time].
            Padding has the id 0.

        Example:
            >>> tokens, mask = model.pad(["one two three", "six"])
            >>> mask.astype(int).tolist()
            [[1, 1, 1, 1], [0, 0, 1, 1]]
        """
        rows = [prompt_ids(self, prompt) for prompt in split_prompts(prompts)[0]]
        if not rows:
            raise GemmaJaxError("There is no prompt to pad. Give at least one.")
        lengths = np.array([len(row) for row in rows])
        time = lengths.max()
        tokens = np.array([[0] * (time - len(row)) + row for row in rows], np.int32)
        mask = np.arange(time) >= time - lengths[:, None]
        return tokens, mask

    def with_adapter(self, path: PathLike) -> Self:
        """Return a model with a PEFT adapter applied. It shares this model's arrays.

        LoRA on the layers' projections stays unmerged. Any other change makes a new tensor.

        Args:
            path: The adapter's folder, or its name on the Hugging Face hub.

        Example:
            >>> run = gj.finetune(model, ["one, zero"], output="lora", steps=1, progress=False)
            >>> tuned = model.with_adapter("lora")
            >>> tuned.params.embedding is model.params.embedding
            True
        """
        return adapters.with_adapter(self, path)

    def save(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        overwrite: bool = False,
        dtype: str | type | np.dtype = "auto",
        quantize: str | None = None,
        text_only: bool = False,
    ) -> None:
        """Write the model with any adapter merged, or write its adapter alone.

        With several processes, each must call this, and the first one writes.

        Args:
            path: The folder to write, or the file for GGUF.
            format: "orbax", "hf" or "gguf" for the model, or "peft" for its adapter. The default is
                "gguf" if `path` ends in .gguf, and otherwise "orbax".
            overwrite: Replace a checkpoint that is already at `path`.
            dtype: The dtype to store the weights in, such as "bfloat16".
            quantize: Store the matrices quantised, for example as "int8".
            text_only: Leave out a multimodal source's vision and audio towers and its processor's
                files, which an "hf" export otherwise keeps.

        Example:
            >>> model.save("exported", "hf")
            >>> gj.load("exported").config == model.config
            True
        """
        refuse_edits(self, "saved")
        if format == "peft":
            if dtype not in ("auto", "float32") or quantize:
                refused = Option("quantize" if quantize else "dtype")
                raise GemmaJaxError("An adapter is written in float32. Leave out ", refused, ".")
            adapters.save_adapter(self, path, overwrite, text_only)
            return
        check_params(self.config, self.params)
        history = self.history + (self.adapter.history if self.adapter else ())
        checkpoint = dataclasses.replace(adapters.model_checkpoint(self), history=history)
        write_from_devices(
            checkpoint, self.params, path, format, dtype, quantize, overwrite, text_only
        )

    def with_edits(self, edits: Mapping[str, Edit]) -> Self:
        """Return a model whose activations are changed by hooks, in generating and in scoring.

        It shares this model's weights. Edits that this model already has run first.

        Args:
            edits: A mapping from sites, such as "layers.1.output" or "layers.*.mlp.output", to JAX
                functions of `(x, positions)` whose result replaces the activation `x`.

        Example:
            >>> token = model.tokenizer.encode(" nine")[0]
            >>> steered = model.with_edits({"logits": lambda x, _: x.at[..., token].add(100)})
            >>> steered.generate("one two three", max_new_tokens=2).text
            ' nine nine'
        """
        return dataclasses.replace(self, edits=add_edits(self.config, self.edits, edits))

    def replace(self, *, params: Params | None = None, config: ModelConfig | None = None) -> Self:
        """Return a model with other weights or another config.

        Args:
            params: Weights that fit the config, such as the result of your own training loop.
            config: A config that fits the weights.

        Example:
            >>> import dataclasses
            >>> narrow = model.replace(config=dataclasses.replace(model.config, window=8))
            >>> narrow.config.window
            8
        """
        config = config or self.config
        params = self.params if params is None else params
        check_params(config, params)
        params = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), params
        )
        return dataclasses.replace(self, config=config, params=params)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {'; '.join(summary(self).values())}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left">{html.escape(value)}</td></tr>'
            for label, value in summary(self).items()
        )
        return f"<b>{html.escape(self.name)}</b><table>{rows}</table>"


def summary(model: Model) -> dict[str, str]:
    """The lines that describe a model, by their labels."""
    config, mesh = model.config, model.target.mesh
    matrix = model.params.layers[0].mlp.up
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    stored = f"{stored_mode(matrix) or matrix.dtype}, {size / 1e6:,.1f} MB"
    layout = "".join(f" {axis}={count}" for axis, count in mesh.shape.items()) if mesh else ""
    lines = {
        "model": f"{config.family}, {config.num_layers} layers of width {config.width:,}",
        "weights": f"{parameter_count(config):,} in {stored}",
        "context": f"{config.context_length:,} tokens",
        "devices": model.target.platform + layout,
    }
    if model.edits:
        lines["edits"] = f"edited at {counted(len(model.edits), 'site')}"
    return lines
