"""The shape of a model. Gemma 1 to 4 and Llama are different values of one `ModelConfig`."""

import dataclasses
import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from gemma_jax.errors import GemmaJaxError, Option, real_number, whole_number

LayerKind = Literal["local", "global"]
Fields = dict[str, Any]  # A config as JSON.

MAX_LAYERS = 1024

# A wheel holds the presets inside the package; a checkout holds them beside it.
_PACKAGED = Path(__file__).parent / "configs"
_PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parent.parent / "configs"

_GEMMA4 = {
    "query_key_norms": True,
    "value_norms": True,
    "output_scales": True,
    "norm_offset": 0.0,
    "query_scalar": 1.0,
}

# What each family fixes. A config's own fields override these.
FAMILIES: dict[str, Fields] = {
    "gemma": {"post_norms": False},
    "gemma2": {},
    "gemma3": {"query_key_norms": True},
    "gemma4": _GEMMA4,
    "embeddinggemma2": _GEMMA4 | {"layer_input_table": False, "tied_head": False},
    "llama": {
        "post_norms": False,
        "norm_offset": 0.0,
        "scale_embedding": False,
        "activation": "silu",
    },
}


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, whose frequencies are divided by `factor`.

    With `ramp`, Llama 3's (low_freq_factor, high_freq_factor, original context), only the slow
    frequencies are divided. With a `share` under 1, only that fraction of the frequencies, the
    fastest, rotate at all.
    """

    base: float = 10_000.0
    factor: float = 1.0
    ramp: tuple[float, float, int] | None = None
    share: float = 1.0

    def __post_init__(self) -> None:
        _positive("RoPE's base", self.base)
        _positive("RoPE's factor", self.factor)
        real_number("RoPE's share", self.share, 0, 1)
        if self.ramp is not None:
            low, high, context = self.ramp
            if not _positive("low_freq_factor", low) < _positive("high_freq_factor", high):
                raise GemmaJaxError("RoPE's low_freq_factor must be below its high_freq_factor.")
            whole_number("RoPE's original context", context, 1)
            object.__setattr__(self, "ramp", (low, high, context))


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """All that can differ from one layer to the next. Layers of one kind share their RoPE."""

    kind: LayerKind
    window: int | None
    rope: Rope
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    shares_keys: bool = False  # It uses the keys of the last layer of its kind that has any.
    keys_as_values: bool = False  # One projection gives both keys and values.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture. It is frozen and hashable, so `jax.jit` takes it as static.

    The names in brackets are those of transformers. The fields from `global_head_dim` on are for
    Gemma 4 and EmbeddingGemma 2.

    Attributes:
        family: "gemma", "gemma2", "gemma3", "gemma4", "embeddinggemma2" or "llama". It is a label
            for checkpoint readers and writers, and the model never reads it.
        vocab_size: The number of rows in the embedding.
        width: The size of the residual stream (hidden_size).
        mlp_width: The MLP's hidden size (intermediate_size).
        num_heads: The number of query heads.
        num_kv_heads: The number of key/value heads.
        head_dim: The size of a head.
        layer_kinds: For each layer, "local" for sliding-window attention, or "global".
        context_length: The most tokens in a sequence (max_position_embeddings).
        query_scalar: Queries are divided by its square root (query_pre_attn_scalar).
        window: How many keys a local query sees, its own included (sliding_window).
        attention_cap: The soft cap on attention scores (attn_logit_softcapping), or None.
        logit_cap: The soft cap on logits (final_logit_softcapping), or None.
        global_rope: RoPE's base and scaling in global layers.
        local_rope: RoPE's base and scaling in local layers.
        norm_epsilon: RMSNorm's epsilon.
        norm_offset: A norm's gain is this plus its weight.
        post_norms: Whether the outputs of attention and of the MLP are normalised.
        query_key_norms: Whether queries and keys are normalised.
        scale_embedding: Whether embeddings are multiplied by the square root of `width`.
        activation: The MLP's activation, "gelu_tanh" or "silu".
        tied_head: Whether the output head is the embedding (tie_word_embeddings).
        global_head_dim: Replaces `head_dim` in global layers.
        global_kv_heads: Replaces `num_kv_heads` in global layers.
        keys_as_values: Whether one projection gives both keys and values in global layers.
        value_norms: Whether values are normalised, by a norm with no weights.
        output_scales: Whether each block ends by scaling the residual stream (layer_scalar).
        shared_layers: How many of the last layers reuse an earlier layer's keys and values.
        shared_mlp_width: Replaces `mlp_width` in those layers.
        layer_input_width: The size of the per-layer embeddings, or 0 for none.
        layer_input_table: Whether those are looked up in a table, as well as projected.
        num_experts: The number of experts in each layer, or 0 for none.
        experts_per_token: How many experts a token is routed to.
        expert_width: An expert's hidden size.
        embedding_size: The size of an embedding model's vectors, or None for a generator. An
            embedding model attends in both directions.

    Example:
        >>> model.config.num_layers, model.config.num_heads
        (3, 4)
    """

    family: str
    vocab_size: int
    width: int
    mlp_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layer_kinds: tuple[LayerKind, ...]
    context_length: int
    query_scalar: float
    window: int | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    global_rope: Rope = dataclasses.field(default_factory=Rope)
    local_rope: Rope = dataclasses.field(default_factory=Rope)
    norm_epsilon: float = 1e-6
    norm_offset: float = 1.0
    post_norms: bool = True
    query_key_norms: bool = False
    scale_embedding: bool = True
    activation: Literal["gelu_tanh", "silu"] = "gelu_tanh"
    tied_head: bool = True

    global_head_dim: int | None = None
    global_kv_heads: int | None = None
    keys_as_values: bool = False
    value_norms: bool = False
    output_scales: bool = False
    shared_layers: int = 0
    shared_mlp_width: int | None = None
    layer_input_width: int = 0
    layer_input_table: bool = True
    num_experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    embedding_size: int | None = None

    def __post_init__(self) -> None:
        # Each error has the field's name as a separate part, so that a checkpoint reader can
        # replace it with the name that its own format uses.
        object.__setattr__(self, "layer_kinds", tuple(self.layer_kinds))
        sizes = "vocab_size width mlp_width num_heads num_kv_heads head_dim context_length"
        for name in [*sizes.split(), "num_layers"]:
            whole_number(name, getattr(self, name), 1)
        for name in ("query_scalar", "norm_epsilon"):
            _positive(name, getattr(self, name))
        for name in ("attention_cap", "logit_cap"):
            if getattr(self, name) is not None:
                _positive(name, getattr(self, name))
        if "local" in self.layer_kinds:
            whole_number("window", self.window, 1)
        _one_of("family", self.family, tuple(FAMILIES))
        _one_of("activation", self.activation, ("gelu_tanh", "silu"))
        for kind in self.layer_kinds:
            _one_of("A layer's kind", kind, ("local", "global"))
        self._check_gemma4()
        for name in ("num_kv_heads", "global_kv_heads"):
            kv_heads = getattr(self, name)
            if kv_heads and self.num_heads % kv_heads:
                raise GemmaJaxError(
                    name,
                    f" is {kv_heads}, but {self.num_heads} query heads can't be shared evenly "
                    f"among {kv_heads} key/value heads. Check the config.",
                )
        for name in ("head_dim", "global_head_dim"):
            size = getattr(self, name)
            if size and size % 2:
                raise GemmaJaxError(name, f" must be even for RoPE, not {size}.")

    def _check_gemma4(self) -> None:
        for name in ("global_head_dim", "global_kv_heads", "shared_mlp_width", "embedding_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        whole_number("layer_input_width", self.layer_input_width, 0)
        if whole_number("num_experts", self.num_experts, 0):
            whole_number("experts_per_token", self.experts_per_token, 1, self.num_experts)
            whole_number("expert_width", self.expert_width, 1)
        owners = self.num_layers - whole_number("shared_layers", self.shared_layers, 0)
        if set(self.layer_kinds[: max(0, owners)]) != set(self.layer_kinds):
            raise GemmaJaxError(
                "shared_layers",
                f" is {self.shared_layers}, but then some layers that share keys have no earlier "
                "layer of their kind to read. Check the config.",
            )

    def check_generates(self, needed_by: str | Option) -> None:
        """Refuse an embedding model."""
        if self.embedding_size is not None:
            raise GemmaJaxError(
                needed_by,
                " needs a model that generates text, and this is an embedding model. Use "
                "model.embed or `gemma-jax embed`, or another model.",
            )

    @property
    def num_layers(self) -> int:
        return len(self.layer_kinds)

    @functools.cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """Derived, so that a stored config doesn't change when `LayerSpec` gains a field."""
        return tuple(map(self._layer, range(self.num_layers)))

    @property
    def cached_layers(self) -> tuple[LayerSpec, ...]:
        """The layers that have keys and values of their own in the KV cache."""
        return tuple(spec for spec in self.layers if not spec.shares_keys)

    def _layer(self, index: int) -> LayerSpec:
        is_global = self.layer_kinds[index] == "global"
        shares_keys = index >= self.num_layers - self.shared_layers
        return LayerSpec(
            kind=self.layer_kinds[index],
            window=None if is_global else self.window,
            rope=self.global_rope if is_global else self.local_rope,
            num_heads=self.num_heads,
            num_kv_heads=(is_global and self.global_kv_heads) or self.num_kv_heads,
            head_dim=(is_global and self.global_head_dim) or self.head_dim,
            mlp_width=(shares_keys and self.shared_mlp_width) or self.mlp_width,
            shares_keys=shares_keys,
            keys_as_values=is_global and self.keys_as_values,
        )

    @classmethod
    def preset(cls, name: str) -> Self:
        """Return the config of a released model.

        Args:
            name: Such as "gemma2-9b". The error for an unknown name lists them all.

        Example:
            >>> gj.ModelConfig.preset("gemma2-9b").num_layers
            42
        """
        _one_of("A preset", name, preset_names())
        return cls.from_dict(json.loads((_PRESETS / f"{name}.json").read_text(encoding="utf-8")))

    @classmethod
    def from_dict(cls, fields: Fields) -> Self:
        """Make a config from what `to_dict` returns.

        Args:
            fields: The fields by name. Those left out take the family's values, and `layer_kinds`
                repeats up to `num_layers`, if that is given.

        Example:
            >>> gj.ModelConfig.from_dict(model.config.to_dict() | {"num_layers": 6}).num_layers
            6
        """
        try:
            fields = {**FAMILIES.get(fields["family"], {}), **fields}
            kinds = fields.get("layer_kinds", ["global"])
            count = whole_number("num_layers", fields.pop("num_layers", len(kinds)), 1)
            if count > MAX_LAYERS:
                raise GemmaJaxError("num_layers", f" is {count:,}; {MAX_LAYERS:,} is the limit.")
            fields["layer_kinds"] = tuple(itertools.islice(itertools.cycle(kinds), count))
            for name in {"global_rope", "local_rope"} & fields.keys():
                fields[name] = Rope(**fields[name])
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise GemmaJaxError(
                f"This is not a gemma-jax config ({error!r}). The presets show the fields."
            ) from error

    def to_dict(self) -> Fields:
        """Return the fields as values that JSON can hold.

        Example:
            >>> model.config.to_dict()["family"]
            'gemma2'
        """
        return dataclasses.asdict(self)


def preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.json")))


def _positive(name: str, value: object) -> float:
    number = real_number(name, value)
    if number <= 0:
        raise GemmaJaxError(name, f" must be above 0, not {value!r}.")
    return number


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise GemmaJaxError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
