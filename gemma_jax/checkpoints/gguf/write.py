"""Writing a GGUF file in llama.cpp's conventions, a block of rows at a time."""

import dataclasses
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType

from gemma_jax.checkpoints.checkpoint import (
    Checkpoint,
    config_differences,
    exported_stop_ids,
    first_few,
    pieces_without_rows,
)
from gemma_jax.checkpoints.families import FAMILIES
from gemma_jax.checkpoints.gguf import gemma4
from gemma_jax.checkpoints.gguf.file import (
    FLOAT_TYPES,
    fits_q4_0,
    int4_to_q4_0,
    quantize_q4_0,
    read_gguf_file,
)
from gemma_jax.checkpoints.gguf.read import (
    DIVISORS,
    GGUF_SAMPLING,
    OTHER_SAMPLING,
    SIZES,
    SUPPRESSED,
    interleaved_rows,
)
from gemma_jax.checkpoints.stream import Block, check_finite
from gemma_jax.checkpoints.tensor import FLOAT32, Tensor, in_file
from gemma_jax.checkpoints.tensor_names import gguf_name, stored_shape
from gemma_jax.config import Fields, ModelConfig, Rope
from gemma_jax.errors import GemmaJaxError, Option, real_number, warn, whole_number
from gemma_jax.model.layers import rope_frequencies
from gemma_jax.ops.quantize import mode_of
from gemma_jax.text.gguf import check_same_ids, stop_fields, vocabulary_fields

_ADJUSTABLE = {  # Beyond its sizes, what llama.cpp lets a file of each family set.
    "gemma": {"global_rope"},
    "gemma2": {"global_rope", "window", "attention_cap", "logit_cap"},
    "gemma3": {"global_rope", "window", "logit_cap", "tied_head"},
    "gemma4": {
        *("global_rope", "window", "logit_cap", "tied_head", "layer_kinds", "keys_as_values"),
        *("global_head_dim", "global_kv_heads", "shared_layers", "shared_mlp_width"),
        *("layer_input_width", "num_experts", "experts_per_token", "expert_width"),
    },
    "llama": {"global_rope", "tied_head"},
}
# Defaults that forbid, force or stop at some tokens.
_TOKEN_RULES = (
    *("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("stop_strings", "min_length", "min_new_tokens", "forced_eos_token_id"),
)

_FLOATS = {Kind[name]: dtype for name, dtype in FLOAT_TYPES.items()}
_QUANTIZED = {"int8": Kind.Q8_0, "int4": Kind.Q4_0}
_ALWAYS_FLOAT32 = ("norm", "scale", "router")  # As llama.cpp needs them.
_GROUP = 32  # Values that share a scale.


class GgufWriter:
    """The constructor checks that GGUF can hold the model, and chooses each tensor's type."""

    def __init__(self, checkpoint: Checkpoint, dtype: np.dtype | None, quantize: str | None):
        self._family = checkpoint.config.family
        self._metadata = _metadata(checkpoint)
        self.tensors = _tensors(checkpoint)
        self.dtype = _narrowest(self.tensors.values()) if dtype is None else dtype
        floats = next(kind for kind, each in _FLOATS.items() if each == self.dtype)
        self.kind = _QUANTIZED[quantize] if quantize else floats

        self._kinds = dict.fromkeys(self.tensors, Kind.F32)
        self._shapes = _shapes(self.tensors)
        uneven = []
        for name, spec in checkpoint.specs.items():
            mode = mode_of(spec.role, quantize)
            if mode and spec.shape[1] % _GROUP:
                uneven.append(name)
                mode = None
            if spec.role not in _ALWAYS_FLOAT32:
                self._kinds[gguf_name(name)] = _QUANTIZED[mode] if mode else floats
            self._shapes[gguf_name(name)] = stored_shape(checkpoint.config, spec)
        if uneven:
            warn(
                f"{self.kind.name} needs rows of a multiple of {_GROUP} values, so "
                f"{first_few(uneven)} are written as {self.dtype.name}."
            )

    @property
    def size(self) -> int:
        return sum(math.prod(self._byte_shape(name)) for name in self.tensors)

    def encode(self, name: str, rows: slice) -> np.ndarray:
        """The bytes of some rows."""
        tensor, kind = self.tensors[name], self._kinds[name]
        with np.errstate(all="ignore"):
            if kind == Kind.Q4_0 and tensor.codes and fits_q4_0(kept := tensor.codes(rows)):
                check_finite(tensor, rows, np.asarray(kept.scales))
                stored = int4_to_q4_0(kept)
            else:
                stored = _stored(check_finite(tensor, rows, tensor.read(rows)), kind)
        if _overflowed(stored, kind):
            raise GemmaJaxError(
                f"{tensor.label} has values too large for {kind.name}. Leave out ",
                Option("quantize"),
                ", and use ",
                Option("dtype", "bfloat16"),
                ".",
            )
        return np.ascontiguousarray(stored).view(np.uint8)

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """Float32 rows of the tensor that we call `name`, as the file would hold them."""
        kind = self._kinds[gguf_name(name)]
        with np.errstate(all="ignore"):
            stored = _stored(values, kind)
            return stored.astype(FLOAT32) if kind in _FLOATS else gguf.dequantize(stored, kind)

    def write(self, path: Path, blocks: Iterable[Block]) -> dict[str, Tensor]:
        """`blocks` are from `encode`, in order. Returns each tensor's bytes in the file."""
        self._write_header(path)
        written = {}
        with path.open("ab") as file:
            for name, rows, values in blocks:
                if rows.start == 0:
                    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                    shape = self._byte_shape(name)
                    written[name] = in_file(name, path, file.tell(), shape, np.dtype(np.uint8))
                file.write(values.data)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        metadata, found = read_gguf_file(path)
        if self._metadata.keys() - metadata.keys() or _shapes(found) != _shapes(self.tensors):
            raise OSError("its header reads back differently")
        return written

    def _write_header(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self._family)
        writer.add_type("model")
        writer.add_string("general.converter", "gemma-jax")
        prefix = "ALL" if self.kind == Kind.F32 else "MOSTLY"
        writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{self.kind.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._metadata.items():
            writer.add_key_value(key, value, *_value_types(key, value))
        for name, shape in self._shapes.items():
            size = math.prod(self._byte_shape(name))
            writer.add_tensor_info(name, shape, FLOAT32, size, self._kinds[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def _byte_shape(self, name: str) -> tuple[int, int]:
        shape = self.tensors[name].shape
        values, size = gguf.GGML_QUANT_SIZES[self._kinds[name]]
        return shape[0], math.prod(shape[1:]) // values * size


def _metadata(checkpoint: Checkpoint) -> Fields:
    """The file's keys. A model that llama.cpp would run differently is an error."""
    config = checkpoint.config
    _check_expressible(config)
    metadata = {f"{config.family}.{key}": value for key, value in _model_fields(config).items()}
    if checkpoint.suppressed_ids:
        metadata[SUPPRESSED] = list(checkpoint.suppressed_ids)
    return metadata | _sampling_fields(checkpoint.sampling) | _tokenizer_fields(checkpoint)


def _tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors under GGUF's names, with the changes that llama.cpp's converter makes."""
    config = checkpoint.config
    tensors = {}
    for name, tensor in with_query_scalar(checkpoint, _query_scalar(config)).tensors.items():
        if checkpoint.specs[name].role == "norm":
            tensor = tensor.mapped(lambda weight, _: weight + np.float32(config.norm_offset))
        elif name.endswith(FAMILIES[config.family].gguf_interleaved):
            tensor = tensor.take_rows(interleaved_rows(tensor.shape[0], config.head_dim))
        tensors[gguf_name(name)] = tensor
    divisors = _rope_divisors(config)
    if divisors is not None:
        tensors[DIVISORS] = Tensor.from_array(DIVISORS, divisors)
    return tensors


def _rope_divisors(config: ModelConfig) -> np.ndarray | None:
    if config.family == "gemma4" and "global" in config.layer_kinds:
        return gemma4.rope_divisors(config)
    if not config.global_rope.ramp:
        return None
    plain = rope_frequencies(Rope(config.global_rope.base), config.head_dim)
    return (plain / rope_frequencies(config.global_rope, config.head_dim)).astype(FLOAT32)


def with_query_scalar(checkpoint: Checkpoint, scalar: float) -> Checkpoint:
    """The same function with another query scale, which the queries' last weights make up for."""
    config = checkpoint.config
    if scalar == config.query_scalar:
        return checkpoint
    factor = np.float32(math.sqrt(scalar / config.query_scalar))
    last = "attention.query_norm" if config.query_key_norms else "attention.query"
    offset = np.float32(config.norm_offset if config.query_key_norms else 0)

    def scaled(tensor: Tensor) -> Tensor:
        changed = tensor.mapped(lambda weight, _: (weight + offset) * factor - offset)
        return dataclasses.replace(changed, base=scaled(tensor.base) if tensor.base else None)

    tensors = {
        name: scaled(tensor) if name.endswith(last) else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    config = dataclasses.replace(config, query_scalar=scalar)
    return dataclasses.replace(checkpoint, config=config, tensors=tensors)


def _query_scalar(config: ModelConfig) -> int:
    """The query scale that llama.cpp assumes, since it has no key for one."""
    if config.family == "gemma4":
        return 1
    if config.num_layers == FAMILIES[config.family].depth_of_27b:
        return config.width // config.num_heads
    return config.head_dim


def _window_period(config: ModelConfig) -> int | None:
    """The n for which every nth layer is global and the others local, if there is one."""
    usual = FAMILIES[config.family].window_period
    if usual is None:
        return None
    for period in (usual, *range(1, config.num_layers + 2)):
        kinds = ["local" if (i + 1) % period else "global" for i in range(config.num_layers)]
        if tuple(kinds) == config.layer_kinds:
            return period
    return None


def _check_expressible(config: ModelConfig) -> None:
    if config.family not in _ADJUSTABLE:
        raise GemmaJaxError(
            f"gemma-jax doesn't write {config.family} as GGUF. Use the hf or orbax format."
        )
    kept = {*SIZES, *_ADJUSTABLE[config.family], "family", "norm_epsilon", "query_scalar"}
    fields = {name: value for name, value in config.to_dict().items() if name in kept}
    fields["num_layers"] = config.num_layers
    if _window_period(config):
        fields["layer_kinds"] = config.layer_kinds
    if config.family != "llama":
        fields["global_rope"]["ramp"] = None
    if config.family != "gemma4":
        fields["global_rope"]["share"] = 1.0
    if config.family == "gemma2":  # It has one RoPE, and its caps can't be turned off.
        fields["local_rope"] = fields["global_rope"]
        fields["attention_cap"] = config.attention_cap or 50.0
        fields["logit_cap"] = config.logit_cap or 30.0
    else:
        fields["local_rope"] = {"base": config.local_rope.base}
    if lost := config_differences(config, ModelConfig.from_dict(fields)):
        named = [f"{name}={ours!r:.80}" for name, (ours, _) in lost.items()]
        why = " (its head was trained apart from its embedding)" if "tied_head" in lost else ""
        raise GemmaJaxError(
            f"llama.cpp's {config.family} can't express this model's {', '.join(named)}{why}. "
            "Use the hf or orbax format."
        )


def _model_fields(config: ModelConfig) -> Fields:
    rope = config.global_rope
    fields: Fields = {key: getattr(config, name) for name, key in SIZES.items()}
    fields["attention.value_length"] = config.head_dim
    fields["attention.layer_norm_rms_epsilon"] = float(config.norm_epsilon)
    fields["rope.freq_base"] = float(rope.base)
    if config.family == "llama":
        fields["rope.dimension_count"] = config.head_dim
    # Where a Gemma 3 file has no factor, readers supply that of the release with its shape.
    if rope.ramp is None and (rope.factor != 1 or config.family == "gemma3"):
        fields["rope.scaling.type"] = "linear"
        fields["rope.scaling.factor"] = float(rope.factor)
    if config.window and "local" in config.layer_kinds:
        fields["attention.sliding_window"] = config.window
        if config.family == "gemma3":
            fields["rope.freq_base_swa"] = float(config.local_rope.base)
    period = _window_period(config)
    if period and period != FAMILIES[config.family].window_period:
        fields["attention.sliding_window_pattern"] = period
    if config.attention_cap:
        fields["attn_logit_softcapping"] = float(config.attention_cap)
    if config.logit_cap:
        fields["final_logit_softcapping"] = float(config.logit_cap)
    if config.family == "gemma4":
        fields |= gemma4.model_fields(config)
    return fields


def _sampling_fields(sampling: Fields) -> Fields:
    if sampling.get("do_sample") is False:
        sampling = sampling | {"temperature": 0}
    fields: Fields = {}
    for name, key in GGUF_SAMPLING.items():
        if name in sampling:
            label = f"The source's default {name}"
            if name == "top_k":
                fields[key] = whole_number(label, sampling[name], -1, 2**31 - 1)
            else:
                fields[key] = real_number(label, sampling[name], 0, 1e30)
    has_key = {*GGUF_SAMPLING, "do_sample", "suppress_tokens"}
    if others := {name: value for name, value in sampling.items() if name not in has_key}:
        fields[OTHER_SAMPLING] = json.dumps(others)
    if ignored := [name for name in _TOKEN_RULES if others.get(name)]:
        warn(
            f"The GGUF file keeps the source's {first_few(ignored)} for gemma-jax, but llama.cpp "
            "has no key for such a default. Give it there with each request."
        )
    return fields


def _tokenizer_fields(checkpoint: Checkpoint) -> Fields:
    tokenizer, rows = checkpoint.tokenizer, checkpoint.config.vocab_size
    if tokenizer is None:
        warn("With no tokenizer, the GGUF file will work only on ids.")
        fields = {"model": "no_vocab"}
    elif beyond := pieces_without_rows(tokenizer, rows):
        raise GemmaJaxError(
            f"The embedding has {rows:,} rows, with none for the tokenizer's {first_few(beyond)}, "
            "and GGUF needs one for each. Use the tokenizer that the model was trained with."
        )
    else:
        fields = vocabulary_fields(tokenizer, rows)
    fields |= stop_fields(tokenizer, exported_stop_ids(checkpoint))
    metadata: Fields = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    if tokenizer:
        check_same_ids(tokenizer, metadata)
        if tokenizer.chat_template:
            metadata["tokenizer.chat_template"] = tokenizer.chat_template
        if tokenizer.tool_template:
            metadata["tokenizer.chat_template.tool_use"] = tokenizer.tool_template
            metadata["tokenizer.chat_templates"] = ["tool_use"]
    return metadata


def _narrowest(tensors: Iterable[Tensor]) -> np.dtype:
    """The float type that loses nothing of the matrices."""
    dtypes = {tensor.dtype for tensor in tensors if len(tensor.shape) == 2}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(_FLOATS.values()) else FLOAT32


def _stored(values: np.ndarray, kind: Kind) -> np.ndarray:
    if kind in _FLOATS:
        return values.astype(_FLOATS[kind], copy=False)
    values = values.astype(FLOAT32, copy=False)
    return quantize_q4_0(values) if kind == Kind.Q4_0 else gguf.quantize(values, kind)


def _overflowed(stored: np.ndarray, kind: Kind) -> bool:
    if kind in (Kind.F32, Kind.BF16):
        return False
    halves = stored.view(np.uint16)
    if kind != Kind.F16:  # Each group starts with its scale, in float16.
        halves = halves[:, :: gguf.GGML_QUANT_SIZES[kind][1] // 2]
    return bool((halves & 0x7FFF).max() >= 0x7C00)


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _value_types(key: str, value: Any) -> tuple[GGUFValueType, GGUFValueType | None]:
    """llama.cpp refuses a key of another type than it expects: sizes and ids are unsigned."""
    if isinstance(value, list):
        return GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]) if value else None
    kind = GGUFValueType.get_type(value)
    if kind == GGUFValueType.INT32 and not key.startswith("general.sampling."):
        return GGUFValueType.UINT32, None
    return kind, None
