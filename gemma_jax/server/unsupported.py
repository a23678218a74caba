"""Fields of OpenAI's and of other servers that would change the output, and that we lack."""

import json

from gemma_jax.server.wire import bad_field
from gemma_jax.text.messages import Json

# With the values at which each asks for nothing that we wouldn't do anyway.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "do_sample": (),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("repeat_penalty", "tfs", "tfs_z", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(
        ("dry_multiplier", "dynatemp_range", "epsilon_cutoff", "eta_cutoff", "mirostat"), (0,)
    ),
    **dict.fromkeys(
        ("mirostat_mode", "n_probs", "no_repeat_ngram_size", "top_a", "xtc_probability"), (0,)
    ),
    **dict.fromkeys(
        ("early_stopping", "include_stop_str_in_output", "no_stop_trim"),
        (False,),
    ),
    **dict.fromkeys(("return_tokens_as_token_ids", "think", "use_beam_search"), (False,)),
    **dict.fromkeys(
        ("bad_words", "bad_words_ids", "documents", "functions", "lora", "stop_token_ids"), ([],)
    ),
    **dict.fromkeys(("chat_template", "ebnf", "grammar", "guided_grammar", "suffix"), ("",)),
    **dict.fromkeys(("adapter", "adapter_id", "lora_path", "lora_request"), ()),
    **dict.fromkeys(("audio", "moderation", "reasoning", "web_search_options"), ()),
    **dict.fromkeys(("eos_token_id", "max_length", "n_predict", "num_predict"), ()),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "structured_outputs"), ()),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
}
_ADVICE = {
    "do_sample": "Pass temperature=0 for greedy decoding.",
    **dict.fromkeys(("reasoning", "think"), "Pass reasoning_effort."),
    "repeat_penalty": "Pass repetition_penalty.",
    "stop_token_ids": "Pass the tokens' text as stop.",
    "use_beam_search": "Pass num_beams.",
    **dict.fromkeys(("functions", "function_call"), "Pass tools and tool_choice."),
    **dict.fromkeys(("max_length", "n_predict", "num_predict"), "Pass max_tokens."),
    **dict.fromkeys(
        ("adapter", "adapter_id", "lora", "lora_path", "lora_request"),
        "Pass the name of a --lora adapter as model.",
    ),
    **dict.fromkeys(
        ("ebnf", "grammar", "guided_grammar", "structured_outputs"),
        "Pass response_format, regex or choices.",
    ),
}


def refuse_unsupported(fields: Json, neutral_here: dict[str, tuple[object, ...]]) -> None:
    """`neutral_here` has the fields whose neutral values depend on the route or the request."""
    for name, neutral in (_NEUTRAL | neutral_here).items():
        if name in fields and fields[name] not in neutral:
            only = f" but as {json.dumps(neutral[0])}" if neutral else ""
            advice = _ADVICE.get(name, "Leave it out.")
            raise bad_field(name, f"isn't supported here{only}. {advice}")
