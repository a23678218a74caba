"""What each format calls our tensors."""

import re

from gemma_jax.checkpoints.families import FAMILIES
from gemma_jax.config import ModelConfig
from gemma_jax.model.params import TensorSpec

# Ours: (Hugging Face's module, GGUF's).
_MODEL = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "layer_inputs.table": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    "layer_inputs.projection": ("model.per_layer_model_projection", "per_layer_model_proj"),
    "layer_inputs.norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
}
_LAYER = {
    "pre_attention_norm": ("input_layernorm", "attn_norm"),
    "attention.query": ("self_attn.q_proj", "attn_q"),
    "attention.key": ("self_attn.k_proj", "attn_k"),
    "attention.value": ("self_attn.v_proj", "attn_v"),
    "attention.output": ("self_attn.o_proj", "attn_output"),
    "attention.query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "attention.key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "pre_mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "mlp.gate": ("mlp.gate_proj", "ffn_gate"),
    "mlp.up": ("mlp.up_proj", "ffn_up"),
    "mlp.down": ("mlp.down_proj", "ffn_down"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "experts.router": ("router.proj", "ffn_gate_inp"),
    "experts.router_scale": ("router.scale", "ffn_gate_inp.scale"),
    "experts.expert_scales": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts.pre_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "experts.gate_and_up": ("experts.gate_up_proj", "ffn_gate_up_exps"),
    "experts.down": ("experts.down_proj", "ffn_down_exps"),
    "experts.post_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "experts.mlp_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "layer_input.gate": ("per_layer_input_gate", "inp_gate"),
    "layer_input.output": ("per_layer_projection", "proj"),
    "layer_input.norm": ("post_per_layer_input_norm", "post_norm"),
    "output_scale": ("layer_scalar", "layer_output_scale"),
}
# In Hugging Face's models these are no module's weight, so their keys have no ".weight".
_BARE = ("router_scale", "expert_scales", "experts.gate_and_up", "experts.down", "output_scale")
_KEYS_AND_VALUES = re.compile(r"layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)(\.|$)")

# Wrappers add these anywhere in a key: torch.compile, DataParallel, FSDP, activation checkpointing.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\."
)
# What holds the layers: PEFT, transformers, multimodal Gemma, TRL, Lightning Fabric.
_HOLDERS = re.compile(r"^((base_model|model|language_model|pretrained_model|_forward_module)\.)*")
_GEMMA_PYTORCH = {
    r"^(text_token_)?embedder\.": "embed_tokens.",
    r"\.query_norm\.": ".q_norm.",
    r"\.key_norm\.": ".k_norm.",
}
# The vision and audio towers and their projectors, in transformers and in gemma_pytorch.
_TOWERS = re.compile(
    r"(^|\.)(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio"
    r"|vision_embedder|siglip_vision_model|mm_soft_embedding_norm|mm_input_projection)(\.|$)"
)
_ROPE_TABLES = re.compile(r"(^|\.)(rotary_emb(_local)?|(local_|global_)?freqs_cis)(\.|$)")
# A tower's key in the releases' files, and the module that transformers 5 loads it into.
_TOWER_RENAMES = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
# The settings for turning images, video and audio into a tower's input.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def hf_module(config: ModelConfig, name: str) -> str:
    """For example, "model.layers.3.self_attn.q_proj" for "layers.3.attention.query"."""
    renamed = FAMILIES[config.family].hf_modules
    if name in _MODEL:
        return renamed.get(name, _MODEL[name][0])
    _, index, part = name.split(".", 2)
    if part == "pre_mlp_norm" and not config.post_norms:
        part = "post_attention_norm"  # Gemma 1 and Llama name this norm after what precedes it.
    return f"model.layers.{index}.{renamed.get(part, _LAYER[part][0])}"


def hf_key(config: ModelConfig, name: str) -> str:
    """The tensor's key in a state dictionary."""
    module = hf_module(config, name)
    return module if name.endswith(_BARE) else f"{module}.weight"


def stored_shape(config: ModelConfig, spec: TensorSpec) -> tuple[int, ...]:
    """Other formats give the experts an axis of their own."""
    if spec.role != "experts":
        return spec.shape
    rows, columns = spec.shape
    return config.num_experts, rows // config.num_experts, columns


def is_unused(config: ModelConfig, key: str) -> bool:
    """Whether a plain key is of the keys or values of a layer that shares another's.

    Gemma 4's releases hold such tensors, and nothing reads them.
    """
    match = _KEYS_AND_VALUES.match(key)
    first_shared = config.num_layers - config.shared_layers
    return match is not None and first_shared <= int(match[1]) < config.num_layers


def gguf_name(name: str) -> str:
    if name in _MODEL:
        return f"{_MODEL[name][1]}.weight"
    _, index, part = name.split(".", 2)
    theirs = f"blk.{index}.{_LAYER[part][1]}"
    return theirs if theirs.endswith(".scale") else f"{theirs}.weight"


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def plain_key(key: str) -> str:
    """A PyTorch key in Hugging Face's spelling, with no prefix: "layers.0.mlp.up_proj.weight"."""
    key = _HOLDERS.sub("", unwrapped(key))
    for theirs, ours in _GEMMA_PYTORCH.items():
        key = re.sub(theirs, ours, key)
    return key


def is_tower(key: str) -> bool:
    """Whether a PyTorch key is a weight of a vision or audio tower, or of its projector."""
    return bool(_TOWERS.search(key)) and not _ROPE_TABLES.search(key)


def is_text(key: str) -> bool:
    """Whether a text model needs the tensor: it is no tower's, nor a RoPE table that we compute."""
    return not _TOWERS.search(key) and not _ROPE_TABLES.search(key)


def tower_key(key: str) -> str:
    """One spelling for a tower's key, whichever transformers wrote the model or its adapter."""
    key = plain_key(key)
    for theirs, ours in _TOWER_RENAMES.items():
        key = key.replace(theirs, ours)
    return key
