"""Applies a checkpoint's generation_config.json, as far as it changes greedy decoding.

A setting that is also an option of `generate` is that option's default. The banned sequences have
no option, and always apply. Whether to sample or to search is left to the call.
"""

from collections.abc import Mapping
from typing import Any

from gemma_jax.api.loaded import LoadedModel, refuse_tracers
from gemma_jax.api.options import GenerationOptions
from gemma_jax.engine.penalties import BannedSequences
from gemma_jax.errors import GemmaJaxError, Option

# From transformers' name for a setting to ours.
_OPTIONS = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
}
# The settings that we can't apply, each with the value at which it does nothing.
_UNSUPPORTED = {
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}


def options_for(model: LoadedModel, given: Mapping[str, object]) -> GenerationOptions:
    """The options that a user gave, with the checkpoint's defaults for the rest."""
    refuse_tracers(*given.values())
    defaults = default_options(model)
    given = {
        name: value for name, value in given.items() if value is not None or name not in defaults
    }
    if any(given.get(name) is not None for name in ("json_schema", "regex", "choices")):
        defaults.pop("stop", None)  # The grammar says where the text ends.
        defaults.pop("min_new_tokens", None)
    elif given.get("tools"):
        defaults.pop("min_new_tokens", None)
    limit = given.get("max_new_tokens")
    if isinstance(limit, int) and "min_new_tokens" in defaults:
        defaults["min_new_tokens"] = min(defaults["min_new_tokens"], limit)
    try:
        return GenerationOptions.of(defaults | given)
    except GemmaJaxError as error:
        GenerationOptions.of(given)  # If the call is wrong by itself, this says so.
        inherited = ", ".join(name for name in defaults if name not in given)
        raise GemmaJaxError(
            error, f" The model's generation_config.json sets {inherited}; a call can override it."
        ) from None


def default_options(model: LoadedModel) -> dict[str, Any]:
    settings = model.sampling
    defaults = {ours: settings[key] for key, ours in _OPTIONS.items() if settings.get(key)}
    if biases := settings.get("sequence_bias"):
        defaults["logit_bias"] = {ids[0]: bias for ids, bias in biases if len(ids) == 1}
    return defaults


def suppressed_ids(model: LoadedModel) -> tuple[int, ...]:
    """The tokens that are never generated. As in transformers, a stop token is no bad word."""
    bad_words = [ids[0] for ids in model.sampling.get("bad_words_ids") or () if len(ids) == 1]
    banned = (token for token in bad_words if token not in model.stop_ids)
    return (*model.suppressed_ids, *banned)


def banned_sequences(model: LoadedModel, prompt: list[int]) -> BannedSequences | None:
    """The bans that depend on the text so far, if the checkpoint has any."""
    settings = model.sampling
    phrases = [ids for ids in settings.get("bad_words_ids") or () if len(ids) > 1]
    ngram_size = settings.get("no_repeat_ngram_size") or 0
    first_tokens = settings.get("begin_suppress_tokens") or []
    if not (phrases or ngram_size or first_tokens):
        return None
    return BannedSequences(prompt, model.config.vocab_size, phrases, ngram_size, first_tokens)


def check_settings(model: LoadedModel, options: GenerationOptions) -> None:
    """Refuse a checkpoint's setting that can't be applied, at all or with these options."""
    settings = model.sampling
    refused = [key for key, off in _UNSUPPORTED.items() if settings.get(key) not in (None, off)]
    if any(len(ids) > 1 for ids, _ in settings.get("sequence_bias") or ()):
        refused.append("a sequence_bias of several tokens")
    if refused:
        raise GemmaJaxError(
            f"The generation_config.json of {model.name} sets {refused[0]}, which gemma-jax can't "
            "apply. Remove it from that file, in a local copy of the model."
        )
    beams_or_draft = options.num_beams > 1 or options.draft is not None
    if beams_or_draft and banned_sequences(model, []):
        raise GemmaJaxError(
            f"The generation_config.json of {model.name} bans sequences of tokens, which ",
            Option("num_beams" if options.num_beams > 1 else "draft"),
            " doesn't support. Leave that out, or remove bad_words_ids, no_repeat_ngram_size and "
            "begin_suppress_tokens from that file.",
        )
