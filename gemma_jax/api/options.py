"""The options of `load` and `generate`. Each is honoured or refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypedDict

from jax.typing import DTypeLike

from gemma_jax.checkpoints.fake_quant import ROUND_TRIPS
from gemma_jax.errors import GemmaJaxError, Option, listed, real_number, whole_number
from gemma_jax.model.params import float_dtype
from gemma_jax.ops.quantize import MODES
from gemma_jax.option_table import OptionTable, option
from gemma_jax.text.schemas import check_size, from_json, schema_text
from gemma_jax.text.tokenizer import checked_text
from gemma_jax.text.tools import Callables, callables, choice_value, tools_text

MAX_SEQUENCES = 256  # Samples or beams for one prompt.
NOT_STREAMED = ("num_beams", "length_penalty", "num_return", "top_logprobs")

_CONSTRAINTS = ("json_schema", "regex", "choices", "tools")
_COMBINES_WITH = {"json_schema": "tools", "tools": "stop"}

_MAX_BIAS = 1e30  # Times the largest penalty, it is still a float32.


@dataclass(frozen=True, kw_only=True)
class SourceOptions(OptionTable):
    """How a source is opened, for `load`, `convert` and `verify`."""

    adapter: object = option(None, object, "a PEFT adapter to apply", repeatable=True, metavar="A")
    tokenizer: object = option(
        None, object, "a tokenizer to use instead of the checkpoint's", metavar="PATH"
    )
    config: object = option(
        None, object, "a preset or a JSON file, for a checkpoint that has no config"
    )
    revision: str | None = option(None, str, "a branch, tag or commit of a hub model")
    requantize_base: str | None = option(
        None,
        str,
        "round the base to this 4-bit type before merging, as QLoRA training did; none merges "
        "on the stored base",
        choices=ROUND_TRIPS,
    )


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(OptionTable):
    """How a model is stored on the devices, for `load`."""

    dtype: DTypeLike = option(
        "auto", object, "the dtype of the weights", choices=("auto", "float32", "bfloat16")
    )
    quantize: str | None = option(None, str, "quantise the matrices to 8 or 4 bits", choices=MODES)
    mesh: object = option(None, object, "shard over devices: auto, or sizes such as data=2,model=4")
    cache_dtype: str | None = option(
        None, str, "the dtype of the KV cache", choices=("float32", "bfloat16", "int8")
    )
    attention: str = option("auto", str, "the attention kernels", choices=("auto", "xla", "fused"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.dtype, str) and self.dtype == "auto"):
            object.__setattr__(self, "dtype", float_dtype(self.dtype).name)


@dataclass(frozen=True, kw_only=True)
class ListOptions(OptionTable):
    """How a list of prompts is run."""

    batch_size: int | None = option(
        None, int, "the most sequences at once (default: the largest batch that fits)", low=1
    )
    progress: bool = option(True, bool, "show a progress bar")


class GenerationKeywords(TypedDict, total=False):
    """`GenerationOptions` for a type checker, but for `num_return`, which picks an overload."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, object] | str | type | None
    regex: str | None
    choices: Sequence[str] | None
    tools: Sequence[Mapping[str, object]] | str | None
    tool_choice: Mapping[str, object] | str | None
    parallel_tool_calls: bool
    thinking: bool
    stop: str | Sequence[str] | None
    ignore_eos: bool
    seed: int | None
    num_beams: int
    length_penalty: float
    top_logprobs: int
    draft: object


class ListKeywords(GenerationKeywords, total=False):
    """The same with `ListOptions`."""

    batch_size: int | None
    progress: bool


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(OptionTable):
    """The options of `generate`, which are also flags and fields of batch rows and requests."""

    max_new_tokens: int = option(256, int, "the most tokens to generate")
    min_new_tokens: int = option(0, int, "forbid end-of-sequence until this many tokens")
    temperature: float | None = option(
        None, float, "sample at this temperature (default: greedy)", high=1e30, metavar="T"
    )
    top_k: int | None = option(
        None, int, "sample from only this many likeliest tokens", low=1, metavar="K"
    )
    top_p: float | None = option(
        None,
        float,
        "sample from the likeliest tokens with this total probability",
        high=1,
        metavar="P",
    )
    min_p: float | None = option(
        None, float, "drop tokens under this fraction of the top probability", high=1, metavar="P"
    )
    repetition_penalty: float = option(
        1.0, float, "above 1, penalise tokens of the prompt and the output", low=1e-6, high=1e6
    )
    presence_penalty: float = option(
        0.0, float, "subtract this from the logit of each generated token", low=-1e6, high=1e6
    )
    frequency_penalty: float = option(
        0.0,
        float,
        "subtract this from a token's logit each time it is generated",
        low=-1e6,
        high=1e6,
    )
    logit_bias: Mapping[int, float] | None = option(
        None, object, 'add to the logits of token ids, such as {"42": -1.5}', metavar="JSON"
    )
    json_schema: str | None = option(
        None, object, "generate JSON that fits this schema", metavar="JSON"
    )
    regex: str | None = option(
        None, str, "generate text that matches this regular expression", metavar="PATTERN"
    )
    choices: tuple[str, ...] | None = option(
        None, object, "generate exactly one of these strings", repeatable=True, metavar="TEXT"
    )
    tools: str | None = option(
        None, object, "the schemas of functions that the model may call", metavar="JSON"
    )
    tool_choice: object = option(
        "auto",
        object,
        "which tool to call: auto, none, required, or a function's name",
        metavar="CHOICE",
    )
    parallel_tool_calls: bool = option(True, bool, "allow several tool calls in a reply")
    thinking: bool = option(False, bool, "let Gemma 4 think before it answers")
    stop: tuple[str, ...] = option(
        (), object, "stop at this string, and leave it out", repeatable=True, metavar="TEXT"
    )
    ignore_eos: bool = option(False, bool, "keep generating past end-of-sequence tokens")
    seed: int | None = option(None, int, "the random seed, which makes sampling repeatable")
    num_beams: int = option(
        1, int, "above 1, run beam search with this many beams", low=1, high=MAX_SEQUENCES
    )
    # Within these bounds, the powers of a length stay in float32.
    length_penalty: float = option(
        1.0, float, "divide a beam's score by its length to this power", low=-7, high=7
    )
    top_logprobs: int = option(0, int, "record this many likeliest tokens at each step")
    num_return: int | None = option(
        None,
        int,
        "return this many samples or best beams for each prompt",
        low=1,
        high=MAX_SEQUENCES,
    )
    # None, "prompt" or a `Model`. `Request` checks it against the target model.
    draft: object = option(
        None,
        object,
        'speculative decoding with a smaller model, or "prompt" for prompt lookup',
        metavar="M",
    )

    RENAMED: ClassVar[Mapping[str, str]] = {
        "assistant_model": "draft",
        "enable_thinking": "thinking",
        "functions": "tools",
        "guided_choice": "choices",
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "max_completion_tokens": "max_new_tokens",
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "n": "num_return",
        "num_return_sequences": "num_return",
        "response_format": "json_schema",
        "sequence_bias": "logit_bias",
        "stop_sequences": "stop",
        "stop_strings": "stop",
    }
    ADVICE: ClassVar[Mapping[str, str]] = {
        "attention_mask": "Give each prompt without padding, in a list.",
        "do_sample": "Decoding is greedy unless you pass a temperature, such as temperature=1.0.",
        "eos_token_id": (
            "The end-of-sequence tokens are the model's stop_ids. Pass stop to end at a text, "
            "or ignore_eos=True to go on past them."
        ),
        "logprobs": "Every result has its logprobs. Pass top_logprobs for the likeliest tokens.",
        "max_length": "Pass max_new_tokens, which doesn't count the prompt.",
        "output_scores": "Every result has its logprobs. Pass top_logprobs for more tokens.",
        "pad_token_id": "Leave it out: prompts and results have no padding.",
        "prompt_lookup_num_tokens": 'Pass draft="prompt".',
        "stream": "Use model.stream.",
        "streamer": "Use model.stream.",
        "use_cache": "Leave it out: the cache is always used.",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        object.__setattr__(self, "json_schema", schema_text(self.json_schema))
        object.__setattr__(self, "regex", _regex_text(self.regex))
        object.__setattr__(self, "choices", _choice_texts(self.choices))
        object.__setattr__(self, "tools", tools_text(self.tools))
        object.__setattr__(self, "tool_choice", choice_value(self.tool_choice))
        _ = self.callables  # It checks the choice against the tools.
        if self.min_new_tokens > self.max_new_tokens:
            raise GemmaJaxError(
                Option("min_new_tokens", self.min_new_tokens),
                " is more than ",
                Option("max_new_tokens", self.max_new_tokens),
                ". Raise that.",
            )
        if self.constraint:
            # With any of these, a text could end where it doesn't fit, or be unable to end.
            others = [*_CONSTRAINTS, "stop", "ignore_eos", "min_new_tokens", "draft"]
            allowed = (self.constraint, _COMBINES_WITH.get(self.constraint))
            self._refuse(self.constraint, *(name for name in others if name not in allowed))
        if self.num_beams > 1:
            self._check_beams()
        elif self.length_penalty != 1:
            raise GemmaJaxError(
                Option("length_penalty"),
                " only ranks beams. Pass ",
                Option("num_beams", 2),
                " or more with it.",
            )
        elif self.copies > 1 and not self.sampling_temperature:
            raise GemmaJaxError(
                "Greedy decoding has one result, not ",
                Option("num_return", self.num_return),
                ". Pass a ",
                Option("temperature"),
                " to sample, or ",
                Option("num_beams"),
                " to search.",
            )

    @property
    def sampling_temperature(self) -> float:
        """0 is greedy. A filter with no temperature samples at 1."""
        if self.temperature is not None:
            return self.temperature
        filtered = any(value is not None for value in (self.top_k, self.top_p, self.min_p))
        return 1.0 if filtered else 0.0

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the text, if any."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def callables(self) -> Callables:
        return callables(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def copies(self) -> int:
        """The number of sequences that one prompt takes."""
        if self.num_beams > 1:
            return self.num_beams
        return self.num_return or 1

    def _refuse(self, used: str, *others: str) -> None:
        """Raise if any of `others` differs from its default, since `used` can't honour it."""
        specs = self.specs()
        if given := [name for name in others if getattr(self, name) != specs[name].default]:
            raise GemmaJaxError(
                Option(used), " doesn't support ", *listed(given, " or "), ". Leave one out."
            )

    def _check_beams(self) -> None:
        sampling = ["top_k", "top_p", "min_p", *(["temperature"] if self.temperature else [])]
        penalties = ["presence_penalty", "frequency_penalty", "logit_bias", "min_new_tokens"]
        self._refuse(
            "num_beams", *sampling, *penalties, *_CONSTRAINTS, "draft", "stop", "top_logprobs"
        )
        if (self.num_return or 1) > self.num_beams:
            raise GemmaJaxError(
                Option("num_return", self.num_return),
                " needs as many beams, not ",
                Option("num_beams", self.num_beams),
                ".",
            )


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = stop if isinstance(stop, list | tuple | set | frozenset) else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise GemmaJaxError(
            Option("stop"), f" must be a non-empty string or a list of them, not {stop!r:.80}."
        )
    return tuple(map(str, strings))


def _biases(given: object) -> dict[int, float] | None:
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


def _regex_text(given: str | None) -> str | None:
    if given is not None:
        check_size("regex", checked_text(given))
    return given


def _choice_texts(given: object) -> tuple[str, ...] | None:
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
        return -_MAX_BIAS
    return real_number("a bias", bias, -_MAX_BIAS, _MAX_BIAS)
