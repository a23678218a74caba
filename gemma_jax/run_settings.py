"""The form in which a stopped run records its config and options, so that later releases resume it.

Release 0.1.0 recorded every field that it had. Any other field counts only where it differs from
its default, so adding one leaves the records of earlier runs true.
"""

import dataclasses
from typing import Any

# By class name. These lists never change.
_FIELDS_OF_VERSION_1 = {
    "ModelConfig": """
        family vocab_size width mlp_width num_heads num_kv_heads head_dim layer_kinds context_length
        query_scalar window attention_cap logit_cap global_rope local_rope norm_epsilon norm_offset
        post_norms query_key_norms scale_embedding activation tied_head
    """,
    "Rope": "base factor ramp",
    "GenerationOptions": """
        max_new_tokens temperature top_k top_p min_p repetition_penalty stop ignore_eos seed
        num_beams length_penalty top_logprobs num_return draft
    """,
    "TrainingOptions": """
        steps epochs batch_size accumulate max_length chat seed full rank alpha modules
        learning_rate schedule warmup_steps weight_decay max_grad_norm remat eval_every
        eval_max_new_tokens save_every format resume overwrite progress
    """,
    "Prompter": "template chat system escapes",
}


def recorded(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that a run records, with those of any dataclass inside it."""
    always = _FIELDS_OF_VERSION_1.get(type(settings).__name__, "").split()
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name in always or value != _default(field):
            values[field.name] = recorded(value) if dataclasses.is_dataclass(value) else value
    return values


def _default(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()
