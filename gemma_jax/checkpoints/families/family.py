"""What a reader or a writer may ask about a family. Each family overrides what differs."""

from typing import ClassVar

from gemma_jax.config import MAX_LAYERS, Fields, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError

HF_RAMP = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Family:
    name: ClassVar[str]  # `ModelConfig.family`, and GGUF's architecture.
    eos_id: ClassVar[int] = 1  # For a checkpoint that names none and has no tokenizer.
    window_period: ClassVar[int | None] = None  # One layer in so many is global. None: all are.
    one_rope: ClassVar[bool] = False  # Whether local layers have the global layers' RoPE.

    # Hugging Face's config.json.
    hf_model_types: ClassVar[tuple[str, ...]]  # We write the last.
    hf_architecture: ClassVar[str]
    hf_defaults: ClassVar[Fields]  # The fields that it has, as transformers fills them in.
    hf_activation_key: ClassVar[str] = "hidden_act"
    hf_activation: ClassVar[str] = "gelu_pytorch_tanh"  # Where the config names none.
    hf_misnamed_activations: ClassVar[dict[str, str]] = {}  # What it says, and what it means.
    hf_has_window_pattern: ClassVar[bool] = False  # Whether sliding_window_pattern is read.
    hf_rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3")
    hf_refused: ClassVar[tuple[str, ...]] = (  # Keys that must be off.
        "attention_bias",
        "mlp_bias",
        "use_bidirectional_attention",
        "per_layer_config",
    )
    # Modules that it names otherwise than `tensor_names.py` does, by our name in that table.
    hf_modules: ClassVar[dict[str, str]] = {}

    # PEFT before 0.18 left the factor sqrt(width) out of an adapter on the embedding.
    old_peft_misses_embedding_scale: ClassVar[bool] = False

    # GGUF.
    gguf_defaults: ClassVar[Fields] = {}
    gguf_interleaved: ClassVar[tuple[str, ...]] = ()  # Tensors whose heads have their halves mixed.
    depth_of_27b: ClassVar[int | None] = None  # That size scales queries by width / heads.

    def hf_text_config(self, config: Fields) -> Fields:
        """The part of config.json that describes the text model."""
        return config

    def correct_hf(self, fields: Fields, model_type: str) -> Fields:
        """The fields in `hf_defaults`, as read, changed to what transformers acts on."""
        return fields

    def hf_ropes(self, text_config: Fields) -> dict[str, Fields]:
        """Each RoPE's parameters in transformers' spelling, by the name of our field."""
        parameters = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
        rope = {"rope_theta": text_config.get("rope_theta", Rope.base)} | parameters
        if self.one_rope:
            return {"global_rope": rope, "local_rope": rope}
        return {"global_rope": rope}

    def hf_own_fields(self, text_config: Fields, ours: Fields) -> Fields:
        """The fields of our config that it adds to, or changes in, those read for every family."""
        return {}

    def hf_rope_fields(self, config: ModelConfig) -> Fields:
        """RoPE in config.json, as both transformers 4 and 5 read it."""
        rope = config.global_rope
        fields: Fields = {"rope_theta": rope.base}
        if rope.ramp is not None:
            ramp = dict(zip(HF_RAMP, rope.ramp, strict=True))
            fields["rope_scaling"] = {"rope_type": "llama3", "factor": rope.factor, **ramp}
        elif rope.factor != 1:
            fields["rope_scaling"] = {"rope_type": "linear", "factor": rope.factor}
        return fields

    def hf_extra_fields(self, config: ModelConfig) -> Fields:
        """What its config.json must have beyond the fields of every family."""
        return {}

    def correct_gguf(self, metadata: Fields, release: ModelConfig | None) -> Fields:
        """Values to replace those that converters get wrong. `release` has the file's shapes."""
        return {}


def periodic_kinds(period: int) -> list[str]:
    """One cycle of layer kinds, in which only the last layer is global."""
    return ["local"] * min(period - 1, MAX_LAYERS) + ["global"]


def unsupported(key: str, value: object) -> GemmaJaxError:
    return GemmaJaxError(
        f"{key} is {value!r:.200}, which gemma-jax doesn't implement. "
        "Run this model with transformers."
    )
