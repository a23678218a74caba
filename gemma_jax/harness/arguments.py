"""The `--model_args` of the harness's `hf` model, as arguments of `load`."""

import inspect
from typing import Any

from gemma_jax.api.load import load
from gemma_jax.errors import GemmaJaxError, warn

_OURS = list(inspect.signature(load).parameters)[1:]
# At these values, an argument asks for what we do anyway, or for nothing that changes a result.
_ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "trust_remote_code": (True,),  # A checkpoint's code is never run, and the tasks' isn't ours.
    "backend": ("default", "causal"),
    "attn_implementation": ("eager", "sdpa", "flash_attention_2", "flex_attention"),
    "softmax_dtype": ("float32", "float"),
    "truncation": (True,),
    "logits_cache": (True,),
    "use_fast_tokenizer": (True,),
    "low_cpu_mem_usage": (True,),
    "autogptq": (True,),
    "gptqmodel": (True,),
    "tensor_parallel_size": (1,),
}
_INSTEAD = {
    "load_in_8bit": "quantize=int8",
    "tensor_parallel_size": "mesh=auto",
    "max_model_len": "max_length",
    "token": "the variable HF_TOKEN",
    "cache_dir": "the variable HF_HOME",
}


def load_arguments(pretrained: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The source and the options for `load`."""
    options = {name: value for name, value in given.items() if not _asks_nothing(name, value)}
    inner = [options.pop(name) for name in ("subfolder", "gguf_file") if name in options]
    source = "/".join(map(str, [pretrained, *inner])) if inner else pretrained
    if "peft" in options:
        _set(options, "adapter", options.pop("peft"))
    spread = [options.pop("parallelize", False), options.get("device_map") == "auto"]
    if any(spread):
        options.pop("device_map", None)
        options.setdefault("mesh", "auto")
    if options.pop("load_in_4bit", False):
        kind = options.pop("bnb_4bit_quant_type", "fp4")  # The default in transformers.
        double = options.pop("bnb_4bit_use_double_quant", False)
        _set(options, "requantize_base", f"{kind}-double" if double else kind)
        if "bnb_4bit_compute_dtype" in options:
            options["dtype"] = options.pop("bnb_4bit_compute_dtype")
    if isinstance(dtype := options.get("dtype"), str):
        options["dtype"] = "float32" if dtype == "float" else dtype.removeprefix("torch.")
    if "revision" in options:
        options["revision"] = str(options["revision"])  # The harness reads "1000" as a number.
    if unknown := [name for name in options if name not in _OURS]:
        name = unknown[0]
        way = f"Use {_INSTEAD[name]}" if name in _INSTEAD else f"It takes {', '.join(_OURS)}"
        raise GemmaJaxError(f"The gemma-jax model can't honour the argument {name}. {way}.")
    return source, options


def check_device(device: str | None, platform: str) -> None:
    """The harness's command says cuda:0 unless it is told otherwise, so that means nothing."""
    if device in (None, "auto", "cuda:0", platform) or (device, platform) == ("cuda", "gpu"):
        return
    if device != "cuda":
        variable = "CUDA_VISIBLE_DEVICES" if str(device).startswith("cuda") else "JAX_PLATFORMS"
        raise GemmaJaxError(f"JAX chooses the device, not {device=}. Set {variable}.")
    warn(f"device is cuda, but JAX has no GPU. Running on the {platform}.")


def _asks_nothing(name: str, value: Any) -> bool:
    if name == "revision" and value == "main":
        return True  # The harness's default, even for a folder.
    if name in _OURS:
        return False
    return value is None or value is False or value == "" or value in _ALREADY_SO.get(name, ())


def _set(options: dict[str, Any], name: str, value: Any) -> None:
    if options.setdefault(name, value) != value:
        raise GemmaJaxError(f"The arguments give {name} twice: {options[name]!r} and {value!r}.")
