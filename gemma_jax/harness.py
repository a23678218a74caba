"""A model for lm-evaluation-harness. Needs the `eval` extra.

Importing this module registers the model "gemma-jax", and running it is the harness's own command:

    python -m gemma_jax.harness --model gemma-jax --model_args pretrained=demo --tasks TASK
"""

import collections
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gemma_jax.api.load import load
from gemma_jax.api.loaded import tokenizer_of
from gemma_jax.api.model import Model
from gemma_jax.errors import GemmaJaxError, warn, whole_number
from gemma_jax.text.chat_template import render_chat

try:
    import lm_eval.models  # noqa: F401 (its own models must be registered before any other)
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError("gemma_jax.harness needs lm-eval: pip install 'gemma-jax[eval]'") from error

_LOAD_ARGUMENTS = list(inspect.signature(load).parameters)[1:]
# At these values, an argument asks for what we do anyway, or for nothing that changes a result.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "trust_remote_code": (True,),  # A checkpoint's code is never run, and the tasks' isn't ours.
    "backend": ("default", "causal"),
    "attn_implementation": ("eager", "sdpa", "flash_attention_2", "flex_attention"),
    "softmax_dtype": ("float32", "float"),
    "truncation": (True,),
    "logits_cache": (True,),
    "use_fast_tokenizer": (True,),
    "low_cpu_mem_usage": (True,),
    "autogptq": (True,),
    "gptqmodel": (True,),
    "tensor_parallel_size": (1,),
}
_ALTERNATIVES = {
    "load_in_8bit": "quantize=int8",
    "tensor_parallel_size": "mesh=auto",
    "max_model_len": "max_length",
    "token": "the variable HF_TOKEN",
    "cache_dir": "the variable HF_HOME",
}
_MAX_REQUESTS = 4096  # Requests in one call. The harness's cache gets their results after each.
_NEW_TOKENS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


@register_model("gemma-jax")
class HarnessModel(TemplateLM):
    """A model for lm-evaluation-harness. It tokenises and truncates as the `hf` model does.

    Args:
        pretrained: A `Model`, or a source for `load`.
        max_length: The most tokens in a request. By default, the model's context less one.
        batch_size: The most sequences that run at once, or "auto" for the largest batch that fits.
        max_batch_size: An upper bound for "auto".
        device: It is only checked, since JAX chooses the device.
        add_bos_token: Whether a text starts with BOS. By default the tokenizer decides.
        prefix_token_id: The token that stands for an empty context. By default BOS, or else EOS.
        **options: Arguments of `load`, or their names in the `hf` model, such as `peft`.

    Example:
        >>> from lm_eval.api.instance import Instance
        >>> from gemma_jax.harness import HarnessModel
        >>> request = Instance("generate_until", {}, ("one two", {"max_gen_toks": 2}), 0)
        >>> HarnessModel(model).generate_until([request], disable_tqdm=True)
        [' three four']
    """

    def __init__(
        self,
        pretrained: Model | str,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        *,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        if add_bos_token not in (None, True, False):
            raise GemmaJaxError(f"add_bos_token must be True or False, not {add_bos_token!r}.")
        self._add_bos = add_bos_token
        self._prefix_id = prefix_token_id
        source, arguments = load_arguments(pretrained, options)
        if isinstance(source, Model) and arguments:
            raise GemmaJaxError(f"{', '.join(arguments)} can't apply to a model that is loaded.")
        self.model = source if isinstance(source, Model) else load(source, **arguments)
        self.model.config.check_generates("The harness")
        self._tokenizer = tokenizer_of(self.model, "The harness")
        _check_device(device, self.model.target.platform)
        if prefix_token_id is not None:
            whole_number("prefix_token_id", prefix_token_id, 0, self.model.config.vocab_size - 1)
        limit = self.model.config.context_length - 1  # The harness scores one token past it.
        self.max_length = min(limit, whole_number("max_length", max_length or limit, 2))
        automatic = str(batch_size).startswith("auto")
        self.batch_size = max_batch_size if automatic else int(batch_size)

    @property
    def eot_token_id(self) -> int:
        eos = self._tokenizer.eos_id
        return self.model.stop_ids[0] if eos is None else eos

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_id is not None:
            return self._prefix_id
        return self.eot_token_id if self._bos_id is None else self._bos_id

    @property
    def _bos_id(self) -> int | None:
        """The id of BOS, even if the tokenizer doesn't add it."""
        return self._tokenizer.token_id(self._tokenizer.special_tokens.get("bos_token", ""))

    @property
    def tokenizer_name(self) -> str:
        return self.model.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        add_bos = self._add_bos if add_special_tokens is None else add_special_tokens
        ids = self._tokenizer.encode(string, add_bos=add_bos is not False)
        if add_bos and self._add_bos and self._bos_id is not None and ids[:1] != [self._bos_id]:
            return [self._bos_id, *ids]
        return ids

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise GemmaJaxError(f"Only the default chat template is read, not {chat_template!r}.")
        return (self._tokenizer.chat_template or "") if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        # Without a generation prompt, the harness wants the last message left open.
        turns = chat_history if add_generation_prompt else chat_history[:-1]
        text = self._tokenizer.decode(render_chat(self._tokenizer, turns))
        return text if add_generation_prompt else text + chat_history[-1]["content"]

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results = []
        for part in _chunks(requests):
            prompts = [
                self._context_for(context, continuation) for _, context, continuation in part
            ]
            continuations = [continuation for _, _, continuation in part]
            scores = self.model.score(
                prompts, continuations, batch_size=self.batch_size, progress=not disable_tqdm
            )
            for (key, _, _), score in zip(part, scores, strict=True):
                results.append((score.logprob, score.is_greedy))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[tuple[Any, ...]]:
            ids = self.tok_encode(text)
            if ids[:1] == [self.prefix_token_id]:  # The `hf` model scores this second BOS.
                ids = ids[1:]
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return [(None, *make_disjoint_window(window)) for window in rolling]

        by_request = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*by_request)], disable_tqdm))
        results = []
        for request, own in zip(requests, by_request, strict=True):
            results.append(sum(logprob for logprob, _ in itertools.islice(scores, len(own))))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        by_options = collections.defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        results = [""] * len(requests)
        for part in itertools.chain(*map(_chunks, by_options.values())):
            options = _generation_options(requests[part[0]].args[1])
            room = self.max_length - options["max_new_tokens"]
            if room < 1:
                raise GemmaJaxError(f"max_gen_toks must be below max_length ({self.max_length:,}).")
            prompts = [self._truncated(room, self.tok_encode(requests[i].args[0])) for i in part]
            # Beams take no stop strings, so their text is cut afterwards.
            until = options["stop"]
            if options.get("num_beams", 1) > 1:
                options["stop"] = []
            completions = self.model.generate(
                prompts, batch_size=self.batch_size, progress=not disable_tqdm, **options
            )
            for index, out in zip(part, completions, strict=True):
                text = out.text
                for stop in until:
                    text = text.partition(stop)[0]
                results[index] = self._tokenizer.control_pattern.sub("", text)
                self.cache_hook.add_partial("generate_until", requests[index].args, results[index])
        return results

    def _context_for(self, context: list[int], continuation: list[int]) -> list[int]:
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise GemmaJaxError(
                f"A continuation of {len(continuation):,} tokens exceeds max_length "
                f"({self.max_length:,}). Raise it, or use a model with a longer context."
            )
        return self._truncated(room, context)

    def _truncated(self, count: int, ids: list[int]) -> list[int]:
        if len(ids) > count:
            warn(f"Prompts were cut on the left to fit max_length ({self.max_length:,}).")
        return ids[-count:] or [self.prefix_token_id]


def load_arguments(pretrained: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The source and the options for `load`."""
    options = {name: value for name, value in given.items() if not _is_neutral(name, value)}
    inner = [options.pop(name) for name in ("subfolder", "gguf_file") if name in options]
    source = "/".join(map(str, [pretrained, *inner])) if inner else pretrained
    if "peft" in options:
        _set(options, "adapter", options.pop("peft"))
    spread = [options.pop("parallelize", False), options.get("device_map") == "auto"]
    if any(spread):
        options.pop("device_map", None)
        options.setdefault("mesh", "auto")
    if options.pop("load_in_4bit", False):
        kind = options.pop("bnb_4bit_quant_type", "fp4")  # The default in transformers.
        double = options.pop("bnb_4bit_use_double_quant", False)
        _set(options, "requantize_base", f"{kind}-double" if double else kind)
        if "bnb_4bit_compute_dtype" in options:
            options["dtype"] = options.pop("bnb_4bit_compute_dtype")
    if isinstance(dtype := options.get("dtype"), str):
        options["dtype"] = "float32" if dtype == "float" else dtype.removeprefix("torch.")
    if "revision" in options:
        options["revision"] = str(options["revision"])  # The harness reads "1000" as a number.
    if unknown := [name for name in options if name not in _LOAD_ARGUMENTS]:
        name = unknown[0]
        hint = f"It takes {', '.join(_LOAD_ARGUMENTS)}"
        if name in _ALTERNATIVES:
            hint = f"Use {_ALTERNATIVES[name]}"
        raise GemmaJaxError(f"The gemma-jax model can't honour the argument {name}. {hint}.")
    return source, options


def _check_device(device: str | None, platform: str) -> None:
    """The harness's command says cuda:0 unless it is told otherwise, so that means nothing."""
    if device in (None, "auto", "cuda:0", platform) or (device, platform) == ("cuda", "gpu"):
        return
    if device != "cuda":
        variable = "CUDA_VISIBLE_DEVICES" if str(device).startswith("cuda") else "JAX_PLATFORMS"
        raise GemmaJaxError(f"JAX chooses the device, not {device=}. Set {variable}.")
    warn(f"device is cuda, but JAX has no GPU. Running on the {platform}.")


def _is_neutral(name: str, value: Any) -> bool:
    if name == "revision" and value == "main":
        return True  # The harness's default, even for a folder.
    if name in _LOAD_ARGUMENTS:
        return False
    return value is None or value is False or value == "" or value in _NEUTRAL.get(name, ())


def _set(options: dict[str, Any], name: str, value: Any) -> None:
    if options.setdefault(name, value) != value:
        raise GemmaJaxError(f"The arguments give {name} twice: {options[name]!r} and {value!r}.")


def _chunks(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[first : first + _MAX_REQUESTS] for first in range(0, len(items), _MAX_REQUESTS))


def _generation_options(task: dict[str, Any]) -> dict[str, Any]:
    """A task's generation_kwargs as options of `generate`, which refuses any it doesn't know."""
    options = dict(task)
    until, sample = options.pop("until", None) or [], options.pop("do_sample", None)
    lengths = [options.pop(name) for name in _NEW_TOKENS if name in options]
    if sample is False or not (sample or options.get("temperature")):
        for name in ("temperature", "top_k", "top_p", "min_p"):  # The harness means greedy.
            options.pop(name, None)
    else:
        options.setdefault("temperature", 1.0)
    stop = [until] if isinstance(until, str) else [text for text in until if text]
    return options | {"stop": stop, "max_new_tokens": int(lengths[0]) if lengths else 256}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
