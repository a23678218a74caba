"""Formats that we recognise but don't read, so that an error can say how to convert each."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gemma_jax.errors import GemmaJaxError

Evidence = Literal["file", "start", "field", "model_type", "tensor", "pickle", "gguf"]


class Format(NamedTuple):
    """The fields after `hint` are regular expressions. A match of any one identifies it."""

    description: str
    hint: str
    file: str = ""  # A file's or folder's name.
    start: str = ""  # A file's first bytes, as Latin-1.
    field: str = ""  # A key of config.json or adapter_config.json.
    model_type: str = ""  # That key's value.
    tensor: str = ""  # A tensor's name.
    pickle: str = ""  # The text of a pickle that asks for more than tensors.
    gguf: str = ""  # A GGUF file's general.type or general.architecture.


_ORIGINAL = "Use the Hugging Face model that it was made from"
_UNQUANTISED = "Use the unquantised model, or a GGUF, GPTQ or bitsandbytes release of it"

UNSUPPORTED = (
    # Gemma's relatives.
    Format(
        "a drafter (assistant) for Gemma 4, which runs only inside its target's pass",
        "Use the model that it drafts for; any smaller Gemma 4 can be that one's draft",
        model_type=r"^gemma4_(unified_)?assistant$",
        gguf=r"^gemma4.assistant$",
    ),
    Format(
        "Gemma 3n, whose blocks have four residual streams",
        "Run it with transformers, or use its successors, Gemma 4 E2B and E4B",
        model_type=r"^gemma3n",
        gguf=r"^gemma3n$",
    ),
    Format(
        "DiffusionGemma, which writes by denoising and not token by token",
        "Run it with transformers, or use Gemma 4 26B-A4B",
        model_type=r"^diffusion_gemma",
    ),
    # Trainers and their wrappers.
    Format(
        "a DeepSpeed ZeRO checkpoint, with the weights split between ranks",
        "Gather them with the zero_to_fp32.py that DeepSpeed saved with it",
        file=r"^zero_to_fp32\.py$|^global_step\d+$|zero_pp_rank_\d+",
        pickle=r"deepspeed\.",
    ),
    Format(
        "a distributed checkpoint of PyTorch (FSDP), with the weights split between ranks",
        "Gather them with `accelerate merge-weights`, or save with FULL_STATE_DICT",
        file=r"\.distcp$|^pytorch_model_fsdp_(\d+$|rank)",
        tensor=r"(^|\.)_?flat_param(_\d+)?$",
        pickle=r"torch\.distributed\.",
    ),
    Format(
        "verl's FSDP checkpoint, with the weights split between ranks",
        "Gather them with `python -m verl.model_merger merge`",
        file=r"^model_world_size_\d+_rank_\d+\.pt$",
    ),
    Format(
        "an adapter from mlx-lm (MLX), not a PEFT adapter",
        "Merge it with `mlx_lm.fuse --dequantize`, and load the result",
        file=r"^(\d+_)?adapters\.(safetensors|npz)$",
        field=r"^(lora_parameters|fine_tune_type|lora_layers)$",
        tensor=r"\.lora_[ab]$",
    ),
    Format(
        "an adapter in torchtune's own names",
        "Name the folder that has its PEFT copy: adapter_config.json and adapter_model.safetensors",
        file=r"^adapter_(\d+|model)\.pt$",
        tensor=r"\.lora_[ab]\.weight$",
    ),
    Format(
        "an early torchtune's output, whose shards have no index",
        "List them in a pytorch_model.bin.index.json, or save with torchtune 0.5 or later",
        file=r"^hf_model_0002_\d+\.pt$",
    ),
    Format(
        "in the names of Meta's Llama code, which torchtune's own checkpoints share",
        "Use the Hugging Face release, or save with torchtune's FullModelHFCheckpointer",
        file=r"^consolidated\.\d+\.pth$|^meta_model_\d+\.pt$",
        tensor=r"(^|\.)tok_embeddings\.weight$",
    ),
    Format(
        "a LitGPT checkpoint",
        "Convert it with `litgpt convert_from_litgpt`",
        file=r"^lit_model\.pth",
        tensor=r"(^|\.)transformer\.h\.0\.norm_1\.weight$",
    ),
    Format(
        "a classifier or reward model, whose head gives scores and not tokens",
        "Run it with transformers, or use the language model that it was trained from",
        tensor=r"^(\w+\.)*(score|v_head\.summary)\.(\w+\.)*weight$",
    ),
    Format(
        "a Keras (KerasHub) model",
        "Write it as a Hugging Face folder with KerasHub's export_to_transformers",
        file=r"\.(weights\.h5|weights\.json|lora\.h5|keras)$",
        field=r"^registered_name$",
    ),
    Format(
        "a TensorFlow or Keras model (HDF5)",
        "Save it as safetensors with the library that wrote it",
        file=r"\.h5(\.index\.json)?$|^saved_model\.pb$",
        start=r"^\x89HDF",
    ),
    Format(
        "a Flax model from transformers 4",
        "Load it there with from_flax=True, and save it again",
        file=r"\.msgpack(\.index\.json)?$",
    ),
    Format("a NeMo archive", "Export it to Hugging Face's format with NeMo", file=r"\.nemo$"),
    # Quantisers.
    Format(
        "quantised by MLX",
        "Expand it with `mlx_lm.convert --dequantize`, or use the unquantised model",
        field=r"^quantization$",
        tensor=r"\.biases$",
    ),
    Format("an early MLX model (NumPy archive)", _ORIGINAL, file=r"^weights(\.\d+)?\.npz$"),
    Format(
        "quantised by FP8 or ModelOpt",
        _UNQUANTISED,
        tensor=r"\.(weight_scale_inv|weight_scale_2|input_scale)$",
        pickle=r"float8_e",
    ),
    Format("quantised by ExLlama (EXL2 or EXL3)", _UNQUANTISED, tensor=r"\.(q_weight|trellis)$"),
    Format("quantised by HQQ", _UNQUANTISED, file=r"^qmodel\.pt$", tensor=r"\.W_q$"),
    Format("quantised by torchao", _UNQUANTISED, tensor=r"weight_qdata$", pickle=r"torchao\."),
    Format("quantised by Quanto", _UNQUANTISED, tensor=r"\.weight\._data"),
    Format("quantised by AQLM", _UNQUANTISED, tensor=r"\.codebooks$"),
    # Exports for other runtimes.
    Format("an ONNX export", _ORIGINAL, file=r"^onnx$|\.onnx([._]data)?$|^genai_config\.json$"),
    Format(
        "a LiteRT (TensorFlow Lite, MediaPipe) export",
        _ORIGINAL,
        file=r"\.(tflite|task|litertlm)$",
        start=r"^(....TFL3|LITERTLM)",
    ),
    Format("an OpenVINO export", _ORIGINAL, file=r"^openvino_.*\.(xml|bin)$"),
    Format("an MLC export", _ORIGINAL, file=r"^params_shard_\d+\.bin$|^mlc-chat-config\.json$"),
    Format("a CTranslate2 export", _ORIGINAL, start=r"^......Transformer\w*Spec"),
    Format("a Core ML export", _ORIGINAL, file=r"\.(mlpackage|mlmodelc?)$"),
    Format("an ExecuTorch export", _ORIGINAL, file=r"\.pte$"),
    Format("a TensorRT-LLM export", _ORIGINAL, file=r"^rank\d+\.(engine|safetensors)$"),
    Format("a gemma.cpp export", _ORIGINAL, file=r"\.sbs$"),
    # llama.cpp's files that aren't models.
    Format("a llamafile", "Unzip it, and name the GGUF file inside", file=r"\.llamafile$"),
    Format(
        "in GGML, the format before GGUF", "Use a GGUF release", start=r"^(lmgg|fmgg|tjgg|algg)"
    ),
    Format(
        "a GGUF LoRA adapter",
        "Use the PEFT adapter that it was made from, or merge it with `llama-export-lora`",
        gguf=r"^adapter$",
    ),
    Format(
        "a GGUF vision projector (mmproj), with no language model",
        "Name the model's own GGUF file",
        file=r"mmproj.*\.gguf$",
        gguf=r"^(mmproj|clip|clip-vision|projector)$",
    ),
    Format(
        "llama.cpp's importance matrix (imatrix), with no weights",
        "Name the model's own GGUF file",
        file=r"^imatrix|\.imatrix(\.gguf)?$",
        gguf=r"^imatrix$",
    ),
    Format("a GGUF control vector", "Name the model's own GGUF file", gguf=r"^controlvector$"),
)


def refuse_known(where: object, evidence: Evidence, texts: Iterable[str]) -> None:
    """Raise an error that names the format of `where`, if any of `texts` identifies one."""
    texts = list(texts)
    for known in UNSUPPORTED:
        pattern = getattr(known, evidence)
        if pattern and any(re.search(pattern, text, re.DOTALL) for text in texts):
            raise GemmaJaxError(
                f"{where} is {known.description}. gemma-jax doesn't read that. {known.hint}."
            )
