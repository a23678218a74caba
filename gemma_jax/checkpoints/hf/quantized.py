"""Quantised Hugging Face folders, from bitsandbytes, GPTQ and compressed-tensors."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gemma_jax.checkpoints.files import (
    BOOLEAN,
    INTEGER,
    OBJECT,
    TEXT,
    check_settings,
    optional_json,
)
from gemma_jax.checkpoints.tensor import BFLOAT16, FLOAT32, Tensor, WholeReads
from gemma_jax.errors import GemmaJaxError, whole_number
from gemma_jax.ops.quantize import pack, unpack
from gemma_jax.ops.weights import Int4, Int8

_METHODS = (None, "bitsandbytes", "gptq", "gguf")  # The last is a label on floats.
_SETTING_TYPES = {
    **dict.fromkeys(("quant_method", "method", "checkpoint_format", "format"), TEXT),
    **dict.fromkeys(("sym", "desc_act", "is_marlin_format"), BOOLEAN),
    **dict.fromkeys(("group_size", "groupsize", "q_group_size"), INTEGER),
}
_HARMLESS = {
    "shown by the tensors": """
        bits wbits w_bit pack_dtype lm_head dynamic modules_in_block_to_quantize
        block_name_to_quantize modules_to_not_convert load_in_4bit load_in_8bit _load_in_4bit
        _load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage
        llm_int8_skip_modules llm_int8_has_fp16_weight scale_dtype
    """,
    "how the codes were chosen": """
        meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
        dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs
        module_name_preceding_first_block model_name_or_path model_file_base_name
    """,
    "how AutoRound chose them": """
        iters lr minmax_lr amp nsamples n_samples seqlen train_bs gradient_accumulate_steps
        enable_minmax_tuning enable_quanted_input use_quant_input enable_norm_bias_tuning
        low_gpu_mem_usage quant_block_list to_quant_block_names provider
    """,
    "which kernel to run": """
        backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
        bnb_4bit_compute_dtype llm_int8_threshold llm_int8_enable_fp32_cpu_offload
    """,
}
_NO_EFFECT = {"data_type": "int", "act_bits": 16}  # AutoRound's, at these values alone.
_HINT = "Use the unquantised model, or a GGUF, GPTQ or bitsandbytes release of it."

_STATE_KEYS = (
    *("quant_type", "blocksize", "dtype", "shape"),
    *("nested_blocksize", "nested_dtype", "nested_offset"),
)
_DTYPES = {"float32": FLOAT32, "float16": np.dtype(np.float16), "bfloat16": BFLOAT16}

# Google releases Gemma 4's QAT weights in this library's packed int4 (W4A16).
_COMPRESSED = "compressed-tensors"
_PACKED = "pack-quantized"
_CODES_PER_WORD = 8
# The library adds 8 to each code. Flipping the top bit of each half gives two's complement.
_TOP_BITS = 0x88
_W4A16_HINT = "Use a W4A16 release, or the unquantised model."

# Any key that isn't listed must be switched off, such as kv_cache_scheme or input_activations.
_CONFIG_TYPES = {"config_groups": OBJECT, "format": TEXT, "sparsity_config": OBJECT}
_CONFIG_NOTES = (
    *("quant_method", "version", "ignore"),
    *("quantization_status", "global_compression_ratio"),
)
_GROUP_TYPES = {"weights": OBJECT, "format": TEXT}
_WEIGHT_TYPES = {
    "num_bits": INTEGER,
    "type": TEXT,
    "strategy": TEXT,
    "group_size": INTEGER,
    "symmetric": BOOLEAN,
}
_WEIGHT_NOTES = ("observer", "observer_kwargs", "actorder", "scale_dtype", "zp_dtype")


def read_quantization(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Return the folder's settings, and refuse any that we don't know. Call it under `parsing`."""
    settings = config.get("quantization_config") or {}
    OBJECT.check("quantization_config", settings)
    for name in ("quant_config.json", "quantize_config.json"):
        settings = settings | optional_json(folder / name)
    unnamed = "awq" if "zero_point" in settings else None
    method = settings.get("quant_method") or settings.get("method") or unnamed
    if method == _COMPRESSED:
        _check_compressed_config(folder / "config.json", settings)
        return settings
    if method not in _METHODS:
        raise GemmaJaxError(
            f"{folder} is quantised with {method!s:.60}, which gemma-jax doesn't read. {_HINT}"
        )
    where = f"The quantisation config of {folder}"
    harmless = " ".join(_HARMLESS.values()).split()
    harmless += [key for key, value in _NO_EFFECT.items() if settings.get(key) == value]
    # GPTQModel's `dynamic` has further settings for the modules that match each pattern.
    for each in (settings, *(settings.get("dynamic") or {}).values()):
        if method != "gguf" and isinstance(each, dict):
            check_settings(where, each, _SETTING_TYPES, harmless, _HINT)
    return settings


def dequantize(found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    """Replace each quantised weight in `found`, and its companions, by the matrix it stands for."""
    _decode_bitsandbytes(found)
    if settings.get("quant_method") == _COMPRESSED:
        _decode_compressed_tensors(found, settings)
    else:
        _decode_gptq(found, settings)
    for key, tensor in found.items():
        if key.endswith((".weight_packed", ".weight_scale")):
            raise GemmaJaxError(
                f"{tensor.label} is quantised by {_COMPRESSED}, FP8 or ModelOpt, but no "
                f"config.json beside it describes it as {_PACKED} int4. {_W4A16_HINT}"
            )


def _decode_bitsandbytes(found: dict[str, Tensor]) -> None:
    for key in list(found):
        if ".quant_state.bitsandbytes__" in key:
            weight = key.partition(".quant_state.")[0]
            state = json.loads(found.pop(key).whole().tobytes())
            check_settings(key, state, {}, _STATE_KEYS, "Use the unquantised model.")
            found[weight] = _four_bit(found, weight, state)
        elif key.endswith(".SCB"):
            module = key.removesuffix(".SCB")
            layout = found.pop(f"{module}.weight_format", None)
            if layout is not None and layout.whole().any():
                raise GemmaJaxError(
                    f"{layout.label} says that the weight is tiled for one kind of GPU. Load it "
                    "with bitsandbytes 0.45 or later and save it again."
                )
            weight = f"{module}.weight"
            found[weight] = scaled_int8(found[weight], found.pop(key), 127)


def scaled_int8(codes: Tensor, scales: Tensor, divisor: int) -> Tensor:
    """The matrix `codes * scales / divisor`, with one scale for each row."""
    rows, columns = codes.shape
    codes.expect(rows, columns, dtype=np.int8)
    scales.expect(rows)

    def read(rows: slice) -> Int8:
        row_scales = scales.floats(rows)[:, None] / divisor
        return Int8(codes.read(rows), row_scales, FLOAT32)  # type: ignore[arg-type]

    return Tensor.from_codes(codes.label, codes.shape, "int8", read)


def _four_bit(found: dict[str, Tensor], key: str, state: dict[str, Any]) -> Tensor:
    """The matrix is one row-major run of codes, cut into blocks that each have a scale."""
    height, width = (whole_number(f"The shape of {key}", size, 1) for size in state["shape"])
    block_size = whole_number(f"The blocksize of {key}", state["blocksize"], 1)
    dtype = _DTYPES[state["dtype"]]
    packed = found[key]
    codes_per_item = 2 * packed.dtype.itemsize  # The bytes may be labelled as a wider type.
    packed.expect(math.ceil(height * width / codes_per_item), 1)
    levels = found.pop(f"{key}.quant_map").expect(16).whole().astype(np.float32)
    high_half, low_half = np.divmod(np.arange(256), 16)
    levels_of_byte = np.stack([levels[high_half], levels[low_half]], axis=-1)
    scales_of = _block_scales(found, key, state, math.ceil(height * width / block_size))

    def unscaled(start: int, stop: int) -> np.ndarray:
        first_item, skipped = divmod(start, codes_per_item)
        items = packed.flat(first_item, math.ceil(stop / codes_per_item))
        values = levels_of_byte.take(items.view(np.uint8), axis=0).reshape(-1)
        return values[skipped : skipped + stop - start]

    def scales(start: int, stop: int) -> np.ndarray:
        blocks = slice(start // block_size, math.ceil(stop / block_size))
        edges = np.arange(blocks.start, blocks.stop + 1) * block_size
        values_in_block = np.diff(edges.clip(start, stop)).astype(np.intp)
        return scales_of(blocks).repeat(values_in_block)

    def read(rows: slice) -> np.ndarray:
        start, stop = rows.start * width, rows.stop * width
        values = unscaled(start, stop)
        values *= scales(start, stop)
        return values.reshape(-1, width).astype(dtype, copy=False)

    return Tensor(packed.label, (height, width), dtype, read, bits=4)


def _block_scales(
    found: dict[str, Tensor], key: str, state: dict[str, Any], count: int
) -> Callable[[slice], np.ndarray]:
    """A function from a range of blocks to their scales."""
    absmax = found.pop(f"{key}.absmax")
    if "nested_blocksize" not in state:
        return absmax.expect(count).floats
    # With double quantisation the scales are 8-bit codes, in blocks with scales of their own.
    codes = absmax.expect(count, dtype=np.uint8)
    size = whole_number(f"The nested_blocksize of {key}", state["nested_blocksize"], 1)
    levels = found.pop(f"{key}.nested_quant_map").expect(256).whole()
    outer_scales = found.pop(f"{key}.nested_absmax").expect(math.ceil(count / size)).whole()
    offset = np.float32(float(state["nested_offset"]))

    def scales(blocks: slice) -> np.ndarray:
        outer_blocks = np.arange(blocks.start, blocks.stop) // size
        return levels[codes.read(blocks)] * outer_scales[outer_blocks] + offset

    return scales


def _decode_gptq(found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    layout = str(_setting(settings, "checkpoint_format", "format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported_gptq(f"the {layout} layout")
    whole_reads = WholeReads()
    for module in [key.removesuffix(".qweight") for key in found if key.endswith(".qweight")]:
        if f"{module}.qzeros" not in found:
            raise _unsupported_gptq("no qzeros, as in the earliest GPTQ-for-LLaMa")
        # AWQ has the same names, but packs its codes along the outputs, as it does its zeros.
        if found[f"{module}.qweight"].shape[-1] == found[f"{module}.qzeros"].shape[-1]:
            raise _unsupported_gptq("AWQ's layout")
        if f"{module}.bias" in found and not found[f"{module}.bias"].whole().any():
            del found[f"{module}.bias"]  # Old writers add zeros to layers that have no bias.
        matrix = _GptqMatrix(found, module, layout, settings, whole_reads)
        matrix.check_zeros(symmetric=settings.get("sym", True))
        found[f"{module}.weight"] = matrix.tensor()


class _GptqMatrix:
    """One module's qweight, qzeros, scales and g_idx. The file stores them transposed."""

    def __init__(
        self,
        found: dict[str, Tensor],
        module: str,
        layout: str,
        settings: dict[str, Any],
        whole_reads: WholeReads,
    ) -> None:
        parts = (found.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        self.qweight, self.qzeros, self.scales = parts
        self.layout = layout
        self.whole_reads = whole_reads
        groups, rows = self.scales.shape
        bits = 32 * self.qzeros.shape[-1] / rows
        if bits not in (4, 8) or self.qweight.dtype != np.int32:
            bits = _setting(settings, "bits", "wbits", "w_bit") or bits
            raise _unsupported_gptq(f"{bits} bits, packed in {self.qweight.dtype}")
        self.bits = int(bits)
        columns = self.qweight.shape[0] * 32 // self.bits
        self.shape = (rows, columns)
        self.qweight.expect(self.qweight.shape[0], rows)
        self.qzeros.expect(groups, rows * self.bits // 32, dtype=np.int32)
        if f"{module}.g_idx" in found:
            self.group_of = found.pop(f"{module}.g_idx").expect(columns).whole().astype(np.int32)
        elif settings.get("desc_act"):
            raise GemmaJaxError(f"{module} was quantised with desc_act, but has no g_idx.")
        else:
            size = _setting(settings, "group_size", "groupsize", "q_group_size") or -1
            size = size if math.ceil(columns / size) == groups else columns // groups
            self.group_of = np.arange(columns) // size
        if self.group_of.min() < 0 or self.group_of.max() >= groups:
            raise ValueError(f"the columns of {module} don't fit its {groups} groups")

    def zeros(self) -> np.ndarray:
        """[out, groups]. Version 1 stores one less, and borrows from the next field to do so."""
        words = self.qzeros.whole().view(np.uint32)
        if self.layout == "gptq":
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return self._fields(words).T

    def check_zeros(self, symmetric: bool) -> None:
        """Raise an error for zero points that are mislabelled or were overwritten."""
        layout, zeros = self.layout, self.zeros()
        middle = 1 << (self.bits - 1)
        off_by_one = middle + (1 if layout == "gptq" else -1)
        if symmetric and (zeros == off_by_one).all():
            other = "gptq_v2" if layout == "gptq" else "gptq"
            raise GemmaJaxError(
                f"{self.qzeros.label} is labelled {layout}, which makes every zero point "
                f"{off_by_one}, not {middle}: all weights would be shifted. It was written as "
                f'{other}, so set "checkpoint_format": "{other}" in its quantization config.'
            )
        if layout == "gptq" and self._has_lost_zeros():
            raise GemmaJaxError(
                f"{self.qzeros.label} has zero points of 0 from a GPTQ writer before GPTQModel "
                "0.9, which overwrote their neighbours, so some weights can't be recovered. Use "
                "another release, or the unquantised model."
            )

    def _has_lost_zeros(self) -> bool:
        """Old writers stored 0 as -1 with no mask, which sets every higher bit of its word."""
        words = self.qzeros.whole().view(np.uint32)
        fields = self._fields(words).reshape(words.size, -1)
        is_full = fields == (1 << self.bits) - 1
        always_spreads = (is_full[:, :-1] <= is_full[:, 1:]).all()
        return bool(always_spreads and is_full[:, :-1].any())

    def tensor(self) -> Tensor:
        sizes = np.bincount(self.group_of)
        group = int(np.gcd.reduce(sizes))  # Ours are equal, so a short last group splits them all.
        order = np.argsort(self.group_of, kind="stable").astype(np.int32)
        groups = self.group_of[order[::group]]
        shuffled = (np.diff(self.group_of) < 0).any()
        symmetric = (self.zeros() == 8).all()

        def read(rows: slice) -> np.ndarray:
            codes, zeros, scales = self._rows(rows)
            return (codes - zeros[:, self.group_of]) * scales[:, self.group_of]

        def keep(rows: slice) -> Int4:
            codes, zeros, scales = self._rows(rows)
            leaves: list[Any] = [
                pack((codes[:, order] - 8).reshape(-1, len(groups), group)),
                scales[:, groups],
                None if symmetric else (zeros[:, groups] - 8).astype(np.int8),
                order if shuffled else None,
            ]
            return Int4(*leaves, dtype=FLOAT32)  # type: ignore[misc]

        kept = keep if self.bits == 4 and group % 2 == 0 else None
        return Tensor(self.qweight.label, self.shape, FLOAT32, read, self.bits, kept)

    def _rows(self, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def read() -> tuple[np.ndarray, ...]:  # Our rows are the file's columns.
            return self.qweight.whole().T, self.zeros(), self.scales.whole().T.astype(np.float32)

        words, zeros, scales = self.whole_reads.get(self.qweight.label, read)
        return self._fields(words[rows]), zeros[rows], scales[rows]

    def _fields(self, words: np.ndarray) -> np.ndarray:
        """Along the last axis, lowest bits first."""
        fields = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            fields = np.stack([fields & 15, fields >> 4], -1).reshape(len(words), -1)
        return fields.astype(np.int16)


def _setting(settings: dict[str, Any], *spellings: str) -> Any:
    return next((settings[key] for key in spellings if key in settings), None)


def _unsupported_gptq(what: str) -> GemmaJaxError:
    return GemmaJaxError(
        f"This GPTQ checkpoint has {what}. Only 4 and 8 bits, packed in int32 as gptq or gptq_v2, "
        "are supported. Use such a release, or the unquantised model."
    )


def _check_compressed_config(path: Path, settings: dict[str, Any]) -> None:
    """Raise an error unless the `quantization_config` in `path` is of packed int4 weights alone."""
    where = f"The {_COMPRESSED} config in {path}"

    def require(key: str, value: object, *supported: object) -> None:
        if value not in supported:
            raise GemmaJaxError(
                f"{where} sets {key} to {value!r:.60}, which gemma-jax doesn't read. {_W4A16_HINT}"
            )

    require("format", settings.get("format"), _PACKED)
    check_settings(where, settings, _CONFIG_TYPES, _CONFIG_NOTES, _W4A16_HINT)
    sparsity = settings.get("sparsity_config") or {}
    require("the sparsity format", sparsity.get("format"), None, "dense")
    for group in settings["config_groups"].values():
        check_settings(where, group, _GROUP_TYPES, ["targets"], _W4A16_HINT)
        require("format", group.get("format"), None, _PACKED)
        weights = group["weights"]
        require("num_bits", weights.get("num_bits"), 4)
        require("type", weights.get("type"), None, "int")
        require("strategy", weights.get("strategy"), "group", "channel")
        check_settings(where, weights, _WEIGHT_TYPES, _WEIGHT_NOTES, _W4A16_HINT)


def _decode_compressed_tensors(found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    schemes = [group["weights"] for group in settings["config_groups"].values()]
    for key in [key for key in found if key.endswith(".weight_packed")]:
        weight = key.removesuffix("_packed")
        found[weight] = _compressed_matrix(found, weight, schemes)


def _compressed_matrix(found: dict[str, Tensor], key: str, schemes: list[dict[str, Any]]) -> Tensor:
    packed = found.pop(f"{key}_packed")

    def companion(part: str) -> Tensor:
        if f"{key}_{part}" not in found:
            raise GemmaJaxError(f"{packed.label} has no weight_{part}. The file is incomplete.")
        return found.pop(f"{key}_{part}")

    if f"{key}_g_idx" in found:
        raise GemmaJaxError(
            f"{packed.label} has its groups in activation order (weight_g_idx), which "
            f'gemma-jax reads only from GPTQ. Quantise with actorder="weight". {_W4A16_HINT}'
        )
    height, width = map(int, companion("shape").expect(2).whole())
    packed.expect(height, math.ceil(width / _CODES_PER_WORD), dtype=np.int32)
    scales = companion("scale")
    groups = scales.shape[-1]
    scales.expect(height, groups)
    size = width // max(groups, 1)

    def group_size(scheme: dict[str, Any]) -> int:
        return width if scheme["strategy"] == "channel" else min(scheme["group_size"], width)

    matching = [each for each in schemes if group_size(each) == size]
    is_float = jnp.issubdtype(scales.dtype, jnp.floating)
    if not matching or not is_float or size * groups != width or size % 2:
        raise GemmaJaxError(
            f"{scales.label} is {scales.dtype} {list(scales.shape)}, which doesn't fit {width:,} "
            "columns in the config's groups. The file is damaged, or the config is another model's."
        )
    zero_points = None
    if f"{key}_zero_point" in found or not any(each.get("symmetric", True) for each in matching):
        words = math.ceil(height / _CODES_PER_WORD)
        zero_points = companion("zero_point").expect(words, groups, dtype=np.int32)

    def read(rows: slice) -> Int4:
        codes = _signed(packed.read(rows))[:, : width // 2].reshape(-1, groups, size // 2)
        zeros = _compressed_zeros(zero_points, rows) if zero_points else None
        leaves: list[Any] = [codes, scales.read(rows), zeros, None]
        return Int4(*leaves, dtype=FLOAT32)  # type: ignore[misc]

    return Tensor.from_codes(packed.label, (height, width), "int4", read)


def _compressed_zeros(zero_points: Tensor, rows: slice) -> np.ndarray:
    """[rows, groups]. They are packed along the rows, where the codes are along the columns."""
    first, skipped = divmod(rows.start, _CODES_PER_WORD)
    words = zero_points.read(slice(first, math.ceil(rows.stop / _CODES_PER_WORD)))
    return unpack(_signed(words.T)).T[skipped : skipped + rows.stop - rows.start]


def _signed(words: np.ndarray) -> np.ndarray:
    """Rows of the library's int32 words, as the bytes of `Int4.codes`."""
    return np.ascontiguousarray(words).view(np.uint8) ^ _TOP_BITS
