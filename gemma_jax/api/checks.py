"""Refusals, before any compute, of what a model can't do."""

from gemma_jax.api.constraints import ending_tokens, starting_matcher
from gemma_jax.api.defaults import check_settings
from gemma_jax.api.loaded import LoadedModel, tokenizer_of
from gemma_jax.api.options import GenerationOptions
from gemma_jax.errors import GemmaJaxError, Option, counted
from gemma_jax.text.thoughts import needed_channel


def check_options(model: LoadedModel, options: GenerationOptions) -> None:
    vocab_size = model.config.vocab_size
    for name in ("top_logprobs", "num_beams"):
        if getattr(options, name) > vocab_size:
            raise GemmaJaxError(Option(name), f" can't exceed the vocabulary of {vocab_size:,}.")
    if (last := max(options.logit_bias or [0])) >= vocab_size:
        raise GemmaJaxError(
            Option("logit_bias"),
            f" has the id {last:,}, but this model's ids run from 0 to {vocab_size - 1:,}.",
        )
    check_settings(model, options)
    starting_matcher(model, options, ending_tokens(model, options))
    if options.thinking:
        needed_channel(tokenizer_of(model, "The option thinking"))
    if options.stop:
        tokenizer_of(model, "A stop string")
    if options.draft is not None and options.draft != "prompt":
        _check_draft(model, options.draft)


def check_length(
    model: LoadedModel,
    ids: list[int],
    options: GenerationOptions,
    subject: str = "The prompt",
    remedy: str = "Shorten the prompt",
) -> None:
    context = model.config.context_length
    room = context - len(ids)
    if options.max_new_tokens <= room:
        return
    or_fewer = (", or pass ", Option("max_new_tokens", room), " or fewer") if room > 0 else ()
    raise GemmaJaxError(
        f"{subject} ({counted(len(ids), 'token')}) plus ",
        Option("max_new_tokens"),
        f" ({options.max_new_tokens:,}) exceeds this model's context of {context:,}. {remedy}",
        *or_fewer,
        ".",
    )


def check_stream(options: GenerationOptions) -> None:
    if options.num_beams > 1 or options.num_return is not None or options.top_logprobs:
        raise GemmaJaxError(
            "A stream is the text of one sequence as it is written, so it can't take num_beams, "
            "num_return or top_logprobs. Use generate."
        )


def _check_draft(model: LoadedModel, draft: object) -> None:
    if not isinstance(draft, LoadedModel):
        raise GemmaJaxError(Option("draft"), f' must be "prompt" or a loaded Model, not {draft!r}.')
    draft.config.check_generates(Option("draft"))
    ours, theirs = model.tokenizer, draft.tokenizer
    if ours is None or theirs is None:
        same = model.config.vocab_size == draft.config.vocab_size
    else:
        shared = min(ours.vocab_size, theirs.vocab_size)
        ids = list(range(shared // 4, shared * 3 // 4, max(1, shared // 200)))
        same = ours.decode(ids) == theirs.decode(ids)
    if not same:
        raise GemmaJaxError(
            f"The draft model ({draft.name}) has another vocabulary than {model.name}. "
            "Use a smaller model of the same family, or ",
            Option("draft", "prompt"),
            ".",
        )
