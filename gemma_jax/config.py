"""The shape of a model. Gemma 1 to 4 and Llama are different values of one `ModelConfig`."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from gemma_jax.errors import GemmaJaxError, Option, real_number, whole_number

LayerKind = Literal["local", "global"]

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
FAMILIES: dict[str, dict[str, Any]] = {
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
    frequencies are. With a `share` under 1, only that share of them, the fastest, turn at all.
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
    shares_keys: bool = False  # It attends to those of the last layer of its kind that has any.
    keys_as_values: bool = False  # One projection gives both.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Frozen and hashable, so it can be a static argument of `jax.jit`."""

    family: str  # A label for checkpoint readers and writers. The model never looks at it.
    vocab_size: int
    width: int
    mlp_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layer_kinds: tuple[LayerKind, ...]
    context_length: int
    query_scalar: float  # Queries are divided by its square root.
    window: int | None = None  # A local query sees this many keys, its own included.
    attention_cap: float | None = None
    logit_cap: float | None = None
    global_rope: Rope = dataclasses.field(default_factory=Rope)
    local_rope: Rope = dataclasses.field(default_factory=Rope)
    norm_epsilon: float = 1e-6
    norm_offset: float = 1.0  # A norm's gain is this plus its weight.
    post_norms: bool = True
    query_key_norms: bool = False
    scale_embedding: bool = True
    activation: Literal["gelu_tanh", "silu"] = "gelu_tanh"
    tied_head: bool = True

    # Gemma 4's. In global layers, the first two replace `head_dim` and `num_kv_heads`.
    global_head_dim: int | None = None
    global_kv_heads: int | None = None
    keys_as_values: bool = False  # In global layers.
    value_norms: bool = False  # They have no weights.
    output_scales: bool = False  # Each block ends by scaling the whole stream.
    shared_layers: int = 0  # So many last layers have no keys and values of their own.
    shared_mlp_width: int | None = None  # In those layers, it replaces `mlp_width`.
    layer_input_width: int = 0  # Of the per-layer embeddings; 0 for none.
    layer_input_table: bool = True  # Whether they are looked up, as well as projected.
    num_experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    # An embedding model attends both ways, and its head gives this many numbers, not logits.
    embedding_size: int | None = None

    def __post_init__(self) -> None:
        # A field's name is a part of its own in each error, so a reader can put its file's there.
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

    def check_generates(self, user: str | Option) -> None:
        if self.embedding_size is not None:
            raise GemmaJaxError(
                user,
                " needs a model that generates text, and this is an embedding model. Use "
                "model.embed or `gemma-jax embed`, or another model.",
            )

    @property
    def num_layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """Derived, so that a stored config doesn't change when `LayerSpec` gains a field."""
        return tuple(map(self._layer, range(self.num_layers)))

    @property
    def cached_layers(self) -> tuple[LayerSpec, ...]:
        """Those that have an entry in a cache."""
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
        """The config of a released model, such as "gemma2-9b"."""
        _one_of("A preset", name, preset_names())
        return cls.from_dict(json.loads((_PRESETS / f"{name}.json").read_text(encoding="utf-8")))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Read what `to_dict` writes.

        Fields left out take the family's values, and `layer_kinds` repeats up to `num_layers`.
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

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.json")))


def _positive(name: str, value: Any) -> float:
    if real_number(name, value) <= 0:
        raise GemmaJaxError(name, f" must be above 0, not {value!r}.")
    return value


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise GemmaJaxError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
