"""`Model`: weights, with what is needed to use them."""

import dataclasses
import html
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, Unpack, overload

import jax
import numpy as np

from gemma_jax.api import adapters, generation
from gemma_jax.api.chat import Chat, History
from gemma_jax.api.embedding import Embedder, EmbeddingOptions
from gemma_jax.api.generation import core_for, default_batch_size, make_requests, run_all
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.loaded import LoadedModel, Prompt, refuse_edits, split_prompts, tokenizer_of
from gemma_jax.api.options import GenerationKeywords, ListOptions
from gemma_jax.api.outputs import Completion, ReplyStream, Score
from gemma_jax.api.request import check_streamable
from gemma_jax.checkpoints.save import save_model
from gemma_jax.config import ModelConfig
from gemma_jax.engine.edits import with_more
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.model.forward import check_params
from gemma_jax.model.hooks import Edit
from gemma_jax.model.params import Params, parameter_count
from gemma_jax.ops.weights import stored_mode

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Model(LoadedModel):
    """Weights with what is needed to use them. Made by `load`, and never changed."""

    # To a type checker a string is also a sequence of strings, so the first match must win.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        *,
        num_return: None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> Completion: ...

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        *,
        num_return: int,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> list[Completion]: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        *,
        num_return: None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> list[Completion]: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        *,
        num_return: int,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> list[list[Completion]]: ...

    @overload  # An array's type doesn't say whether it is one prompt or several.
    def generate(self, prompt: np.ndarray | jax.Array, **options: Any) -> Any: ...

    def generate(
        self,
        prompt: object,
        *,
        batch_size: int | None = None,
        progress: bool = False,
        **options: object,
    ) -> Completion | list[Completion] | list[list[Completion]]:
        """Continue a prompt (a string, a list of ids or a list of messages), or each of several.

        A prompt gives a `Completion`, or with `num_return` a list of them. Decoding is greedy
        unless a temperature above 0 is given, or a filter with no temperature. The options are
        max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop, ignore_eos,
        seed, num_return, num_beams, length_penalty, top_logprobs and draft: see docs/api.md.
        """
        checked = options_for(self, options)
        running = ListOptions(batch_size=default_batch_size(checked, batch_size), progress=progress)
        prompts, many = split_prompts(prompt)
        requests = make_requests(self, prompts, checked)
        run_all(self, requests, running)
        results = [request.completions() for request in requests]
        if checked.num_return is not None:
            return results if many else results[0]
        return [only for (only,) in results] if many else results[0][0]

    def stream(self, prompt: Prompt, **options: Unpack[GenerationKeywords]) -> ReplyStream:
        """The text of `generate`, piece by piece."""
        tokenizer_of(self, "Streaming")
        checked = options_for(self, options)
        check_streamable(checked)
        (request,) = make_requests(self, [prompt], checked, streamed=True)
        core = core_for(self, [request], batch_size=1)
        request.start(core)
        return request.stream(core.run_until)

    def chat(self, system: str | None = None, messages: History | None = ()) -> Chat:
        """A conversation in the checkpoint's own chat format, which keeps its cache."""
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
        prompt: Prompt | Sequence[Prompt],
        continuation: Prompt | Sequence[Prompt],
        *,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> list[Score]: ...

    def score(
        self,
        prompt: object,
        continuation: object,
        *,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> Score | list[Score]:
        """How likely `continuation` is after `prompt`, as a `Score`.

        Lists give a list: pair by pair, or with a single one against each of the others.
        """
        running = ListOptions(batch_size=batch_size, progress=progress)
        pairs, many = generation.paired(self, prompt, continuation)
        scores = generation.score_pairs(self, pairs, running)
        return scores if many else scores[0]

    def perplexity(self, text: Prompt) -> float:
        """The perplexity of all tokens but the first, which is BOS where the model uses one.

        A text longer than the context is scored in consecutive windows, each begun with BOS.
        """
        ids = self.encode(text)
        if len(ids) < 2:
            raise GemmaJaxError("Perplexity needs a token to predict. Give a longer text.")
        # A window fills every call by itself, so more rows would only take memory.
        scores = generation.score_pairs(
            self, generation.windows(self, ids), ListOptions(batch_size=1, progress=False)
        )
        total = sum(score.logprob for score in scores)
        return math.exp(min(-total / (len(ids) - 1), 700))

    def embed(
        self,
        texts: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        task: str | None = None,
        dimensions: int | None = None,
        *,
        truncate: bool = False,
        progress: bool = False,
    ) -> np.ndarray:
        """Float32 unit vectors from an embedding model: [texts, size], or [size] for one text.

        `task` names a prefix, such as "query" or "document". See docs/embeddings.md.
        """
        options = EmbeddingOptions(task=task, dimensions=dimensions, truncate=truncate)
        embedder = Embedder(self, self.embedding_settings, options)
        return embedder.embed(texts, ListOptions(progress=progress).progress)

    def check(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        num_return: int | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Unpack[GenerationKeywords],
    ) -> None:
        """Raise the error that `generate` would, without computing anything."""
        checked = options_for(self, {"num_return": num_return, **options})
        running = ListOptions(batch_size=batch_size, progress=progress)
        requests = make_requests(self, split_prompts(prompt)[0], checked)
        core_for(self, requests, running.batch_size)

    def with_adapter(self, path: PathLike) -> Self:
        """A new model with a PEFT adapter, from a folder or the hub. It shares this one's arrays.

        LoRA on the layers' projections stays unmerged. Any other change makes a new tensor.
        """
        return adapters.with_adapter(self, path)

    def save(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        overwrite: bool = False,
        dtype: Any = "auto",
        quantize: str | None = None,
    ) -> None:
        """Write the model, with any adapter merged, as "orbax", "hf" or "gguf".

        "peft" writes the adapter alone. The default is "gguf" for such a name, or else "orbax".
        """
        refuse_edits(self, "saved")
        if format == "peft":
            if dtype not in ("auto", "float32") or quantize:
                refused = Option("quantize" if quantize else "dtype")
                raise GemmaJaxError("An adapter is written in float32. Leave out ", refused, ".")
            adapters.save_adapter(self, path, overwrite)
            return
        history = self.history + (self.adapter.history if self.adapter else ())
        parts = (self.config, self.params, self.tokenizer, self.stop_ids)
        save_model(
            *parts,
            path,
            format,
            overwrite,
            dtype=dtype,
            quantize=quantize,
            history=history,
            update_sizes=self.origin.update_sizes,
            sampling=self.sampling,
            embedding_settings=self.embedding_settings,
        )

    def with_edits(self, edits: Mapping[str, Edit]) -> Self:
        """A new model whose activations at these sites are replaced by `edit(x, positions)`.

        It shares this one's weights, and keeps its edits, which come first. See docs/inside.md.
        """
        return dataclasses.replace(self, edits=with_more(self.config, self.edits, edits))

    def replace(self, *, params: Params | None = None, config: ModelConfig | None = None) -> Self:
        """A new model with other weights or another config; this one is unchanged."""
        config, params = config or self.config, self.params if params is None else params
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
    config, mesh = model.config, model.target.mesh
    matrix = model.params.layers[0].mlp.up
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    stored = f"{stored_mode(matrix) or matrix.dtype}, {size / 1e6:,.1f} MB"
    layout = "".join(f" {axis}={count}" for axis, count in mesh.shape.items()) if mesh else ""
    return {
        "model": f"{config.family}, {config.num_layers} layers of width {config.width:,}",
        "weights": f"{parameter_count(config):,} in {stored}",
        "context": f"{config.context_length:,} tokens",
        "devices": model.target.platform + layout,
    } | ({"edits": f"edited at {counted(len(model.edits), 'site')}"} if model.edits else {})
