"""What other tools save that we don't read: how each is known, and the way from there."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gemma_jax.errors import GemmaJaxError

Clue = Literal["file", "start", "field", "model_type", "tensor", "pickle", "gguf"]


class Sign(NamedTuple):
    """Each clue is a regular expression, and any one of them is enough."""

    what: str
    way: str
    file: str = ""  # A file's or folder's name.
    start: str = ""  # A file's first bytes, as Latin-1.
    field: str = ""  # A key of config.json or adapter_config.json.
    model_type: str = ""  # That key's value.
    tensor: str = ""  # A tensor's name.
    pickle: str = ""  # The text of a pickle that asks for more than tensors.
    gguf: str = ""  # A GGUF file's general.type or general.architecture.


_ORIGINAL = "Use the Hugging Face model that it was made from"
_UNQUANTISED = "Use the unquantised model, or a GGUF, GPTQ or bitsandbytes release of it"

SIGNS = (
    # Gemma's relatives.
    Sign(
        "a drafter (assistant) for Gemma 4, which runs only inside its target's pass",
        "Use the model that it drafts for; any smaller Gemma 4 can be that one's draft",
        model_type=r"^gemma4_(unified_)?assistant$",
        gguf=r"^gemma4.assistant$",
    ),
    Sign(
        "Gemma 3n, whose blocks have four residual streams",
        "Run it with transformers, or use its successors, Gemma 4 E2B and E4B",
        model_type=r"^gemma3n",
        gguf=r"^gemma3n$",
    ),
    Sign(
        "DiffusionGemma, which writes by denoising and not token by token",
        "Run it with transformers, or use Gemma 4 26B-A4B",
        model_type=r"^diffusion_gemma",
    ),
    # Trainers and their wrappers.
    Sign(
        "a DeepSpeed ZeRO checkpoint, with the weights split between ranks",
        "Gather them with the zero_to_fp32.py that DeepSpeed saved with it",
        file=r"^zero_to_fp32\.py$|^global_step\d+$|zero_pp_rank_\d+",
        pickle=r"deepspeed\.",
    ),
    Sign(
        "a distributed checkpoint of PyTorch (FSDP), with the weights split between ranks",
        "Gather them with `accelerate merge-weights`, or save with FULL_STATE_DICT",
        file=r"\.distcp$|^pytorch_model_fsdp_(\d+$|rank)",
        tensor=r"(^|\.)_?flat_param(_\d+)?$",
        pickle=r"torch\.distributed\.",
    ),
    Sign(
        "verl's FSDP checkpoint, with the weights split between ranks",
        "Gather them with `python -m verl.model_merger merge`",
        file=r"^model_world_size_\d+_rank_\d+\.pt$",
    ),
    Sign(
        "an adapter from mlx-lm (MLX), not a PEFT adapter",
        "Merge it with `mlx_lm.fuse --dequantize`, and load the result",
        file=r"^(\d+_)?adapters\.(safetensors|npz)$",
        field=r"^(lora_parameters|fine_tune_type|lora_layers)$",
        tensor=r"\.lora_[ab]$",
    ),
    Sign(
        "an adapter in torchtune's own names",
        "Name the folder that has its PEFT copy: adapter_config.json and adapter_model.safetensors",
        file=r"^adapter_(\d+|model)\.pt$",
        tensor=r"\.lora_[ab]\.weight$",
    ),
    Sign(
        "an early torchtune's output, whose shards have no index",
        "List them in a pytorch_model.bin.index.json, or save with torchtune 0.5 or later",
        file=r"^hf_model_0002_\d+\.pt$",
    ),
    Sign(
        "in the names of Meta's Llama code, which torchtune's own checkpoints share",
        "Use the Hugging Face release, or save with torchtune's FullModelHFCheckpointer",
        file=r"^consolidated\.\d+\.pth$|^meta_model_\d+\.pt$",
        tensor=r"(^|\.)tok_embeddings\.weight$",
    ),
    Sign(
        "a LitGPT checkpoint",
        "Convert it with `litgpt convert_from_litgpt`",
        file=r"^lit_model\.pth",
        tensor=r"(^|\.)transformer\.h\.0\.norm_1\.weight$",
    ),
    Sign(
        "a classifier or reward model, whose head gives scores and not tokens",
        "Run it with transformers, or use the language model that it was trained from",
        tensor=r"^(\w+\.)*(score|v_head\.summary)\.(\w+\.)*weight$",
    ),
    Sign(
        "a Keras (KerasHub) model",
        "Write it as a Hugging Face folder with KerasHub's export_to_transformers",
        file=r"\.(weights\.h5|weights\.json|lora\.h5|keras)$",
        field=r"^registered_name$",
    ),
    Sign(
        "a TensorFlow or Keras model (HDF5)",
        "Save it as safetensors with the library that wrote it",
        file=r"\.h5(\.index\.json)?$|^saved_model\.pb$",
        start=r"^\x89HDF",
    ),
    Sign(
        "a Flax model from transformers 4",
        "Load it there with from_flax=True, and save it again",
        file=r"\.msgpack(\.index\.json)?$",
    ),
    Sign("a NeMo archive", "Export it to Hugging Face's format with NeMo", file=r"\.nemo$"),
    # Quantisers.
    Sign(
        "quantised by MLX",
        "Expand it with `mlx_lm.convert --dequantize`, or use the unquantised model",
        field=r"^quantization$",
        tensor=r"\.biases$",
    ),
    Sign("an early MLX model (NumPy archive)", _ORIGINAL, file=r"^weights(\.\d+)?\.npz$"),
    Sign(
        "quantised by compressed-tensors, FP8 or ModelOpt",
        _UNQUANTISED,
        tensor=r"\.(weight_packed|weight_scale(_inv)?|input_scale)$",
        pickle=r"float8_e",
    ),
    Sign("quantised by ExLlama (EXL2 or EXL3)", _UNQUANTISED, tensor=r"\.(q_weight|trellis)$"),
    Sign("quantised by HQQ", _UNQUANTISED, file=r"^qmodel\.pt$", tensor=r"\.W_q$"),
    Sign("quantised by torchao", _UNQUANTISED, tensor=r"weight_qdata$", pickle=r"torchao\."),
    Sign("quantised by Quanto", _UNQUANTISED, tensor=r"\.weight\._data"),
    Sign("quantised by AQLM", _UNQUANTISED, tensor=r"\.codebooks$"),
    # Exports for other runtimes.
    Sign("an ONNX export", _ORIGINAL, file=r"^onnx$|\.onnx([._]data)?$|^genai_config\.json$"),
    Sign(
        "a LiteRT (TensorFlow Lite, MediaPipe) export",
        _ORIGINAL,
        file=r"\.(tflite|task|litertlm)$",
        start=r"^(....TFL3|LITERTLM)",
    ),
    Sign("an OpenVINO export", _ORIGINAL, file=r"^openvino_.*\.(xml|bin)$"),
    Sign("an MLC export", _ORIGINAL, file=r"^params_shard_\d+\.bin$|^mlc-chat-config\.json$"),
    Sign("a CTranslate2 export", _ORIGINAL, start=r"^......Transformer\w*Spec"),
    Sign("a Core ML export", _ORIGINAL, file=r"\.(mlpackage|mlmodelc?)$"),
    Sign("an ExecuTorch export", _ORIGINAL, file=r"\.pte$"),
    Sign("a TensorRT-LLM export", _ORIGINAL, file=r"^rank\d+\.(engine|safetensors)$"),
    Sign("a gemma.cpp export", _ORIGINAL, file=r"\.sbs$"),
    # llama.cpp's files that aren't models.
    Sign("a llamafile", "Unzip it, and name the GGUF file inside", file=r"\.llamafile$"),
    Sign("in GGML, the format before GGUF", "Use a GGUF release", start=r"^(lmgg|fmgg|tjgg|algg)"),
    Sign(
        "a GGUF LoRA adapter",
        "Use the PEFT adapter that it was made from, or merge it with `llama-export-lora`",
        gguf=r"^adapter$",
    ),
    Sign(
        "a GGUF vision projector (mmproj), with no language model",
        "Name the model's own GGUF file",
        file=r"mmproj.*\.gguf$",
        gguf=r"^(mmproj|clip|clip-vision|projector)$",
    ),
    Sign(
        "llama.cpp's importance matrix (imatrix), with no weights",
        "Name the model's own GGUF file",
        file=r"^imatrix|\.imatrix(\.gguf)?$",
        gguf=r"^imatrix$",
    ),
    Sign("a GGUF control vector", "Name the model's own GGUF file", gguf=r"^controlvector$"),
)


def refuse_known(where: object, clue: Clue, texts: Iterable[str]) -> None:
    """Raise an error that says what `where` is, if any of `texts` shows that."""
    texts = list(texts)
    for sign in SIGNS:
        pattern = getattr(sign, clue)
        if pattern and any(map(re.compile(pattern, re.DOTALL).search, texts)):
            raise GemmaJaxError(f"{where} is {sign.what}. gemma-jax doesn't read that. {sign.way}.")
