"""Checkpoints as other libraries write them, from the tiny references."""

import copy
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import peft
import safetensors.torch
import torch

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import tiny

IDS = tiny.random_ids(20)  # One length for every test, so each config compiles once.
DEMO = Path(gj.__file__).parent / "demo"


def logits(source, **options):
    model = source if isinstance(source, gj.Model) else gj.load(source, dtype="float32", **options)
    return np.asarray(gj.forward(model.config, model.params, [IDS])[0][0])


def assert_matches(reference, source, **options):
    tiny.assert_same_logits(logits(source, **options), tiny.reference_logits(reference, IDS))


def values(source, **options):
    """Every tensor of a checkpoint in float32, read block by block."""
    tensors = open_checkpoint(source, **options).tensors
    return {n: np.concatenate([t.floats(r) for r in t.blocks()]) for n, t in tensors.items()}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_json(path, **fields):
    """Set fields, or remove those given as `...`."""
    merged = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def edit_tensors(path, change):
    """`change` gets the file's tensors, and alters them or returns others."""
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    tensors = {key: value.contiguous() for key, value in tensors.items()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def add_demo_tokenizer(folder):
    """It has 512 pieces."""
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)


def adapted(model, folder, seed=1, size=0.05, **settings):
    """A PEFT model on a copy of `model`, with all that it trains moved, and saved to `folder`."""
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    torch.manual_seed(seed)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    resized = model.config.get_text_config().vocab_size not in (tiny.VOCAB, 512)
    targeted = {"embed_tokens", "lm_head"} & set(settings["target_modules"] or ())
    wrapped.save_pretrained(folder, save_embedding_layers=bool(resized or targeted))
    return wrapped.eval()


def gemma_pytorch_state(model, int8=False):
    """The names, fused projections and RoPE table of google/gemma_pytorch."""
    state = {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    state["embedder.weight"] = state.pop("model.embed_tokens.weight")
    for key in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[key.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    state = {
        key.replace("q_norm", "query_norm").replace(".k_norm", ".key_norm"): value
        for key, value in state.items()
    }
    for key, value in list(state.items()) if int8 else ():
        if value.ndim == 2:
            state[f"{key}_scaler"] = scales = value.abs().amax(1) / 127
            state[key] = (value / scales[:, None]).round().to(torch.int8)
    table = torch.ones(16, model.config.head_dim // 2, dtype=torch.complex64)
    return state | {"local_freqs_cis" if "3" in model.config.model_type else "freqs_cis": table}


def gptq_state(model, bits=4, group=32, version=1, symmetric=True, shuffled=False):
    """Packed as AutoGPTQ and GPTQModel do. Also sets `model`'s weights to what that stands for."""
    state, rng = dict(model.state_dict()), np.random.default_rng(0)
    top, shifts = 2**bits - 1, np.arange(0, 32, bits, dtype=np.uint32)
    del state["lm_head.weight"]

    def pack(fields):  # Along the last axis.
        grouped = fields.astype(np.uint32).reshape(len(fields), -1, len(shifts))
        return (grouped << shifts).sum(-1, dtype=np.uint32)

    for key in [key for key in state if "_proj." in key]:
        weight = state.pop(key)
        rows, columns = weight.shape
        g_idx = np.arange(columns) // (columns if group == -1 else group)
        g_idx = rng.permutation(g_idx) if shuffled else g_idx
        shape = rows, g_idx.max() + 1
        scales = (rng.uniform(4, 6, shape) * weight.std().item() / top).astype(np.float16)
        zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(0, top + 1, shape)
        codes = np.clip(np.rint(weight.numpy() / scales[:, g_idx]) + zeros[:, g_idx], 0, top)
        weight.copy_(torch.tensor((codes - zeros[:, g_idx]) * scales[:, g_idx].astype(float)))
        qzeros = pack(zeros.T) - (pack(np.ones_like(zeros.T)) if version == 1 else np.uint32(0))
        packed = {"qweight": pack(codes).T.view(np.int32), "qzeros": qzeros.view(np.int32)}
        packed |= {"scales": scales.T, "g_idx": g_idx.astype(np.int32)}
        for part, array in packed.items():
            state[key.replace("weight", part)] = torch.tensor(np.ascontiguousarray(array))
    return state


def gptq_folder(model, folder, state, **settings):
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", **settings})
    safetensors.torch.save_file(state, folder / "model.safetensors")
    return folder


def write_gguf(model, path, metadata=None, encode=None, extra=None):
    """As llama.cpp's converter does. `metadata` sets keys, or with None removes them."""
    config = model.config
    family = config.model_type.removesuffix("_text")
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    fields = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if family == "gemma3":
        fields |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
        fields["attention.sliding_window_pattern"] = 2
    writer = gguf.GGUFWriter(path, family)
    for key, value in (fields | (metadata or {})).items():
        if value is not None:
            key = key if key.startswith(("tokenizer.", "split.")) else f"{family}.{key}"
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[family]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = dict(extra or {})
    for key, weight in model.named_parameters():
        array = weight.detach().numpy()
        if "norm" in key and family != "llama":
            array = array + 1
        if family == "llama" and ("q_proj" in key or "k_proj" in key):
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        tensors[names.get_name(key, try_suffixes=(".weight",))] = array
    if family == "llama":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = divisors.astype(np.float32)
    for name, array in tensors.items():
        data, kind = (encode and encode(name, array)) or (array, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish_gguf(writer)
    return path


def split_gguf(path, folder):
    """In parts of eight tensors, by the `gguf` package's own splitter. Gives the parts."""
    folder.mkdir(parents=True)
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(folder / "m.gguf", architecture, split_max_tensors=8)
    for key, field in reader.fields.items():
        if key.startswith(architecture):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    finish_gguf(writer)
    return sorted(folder.iterdir())


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def google_tree(model, gating_transposed=True):
    """The flat layout of google-deepmind/gemma's releases."""
    config = model.config
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    tree = {
        "embedder": {"input_embedding": state["model.embed_tokens.weight"]},
        "final_norm": {"scale": state["model.norm.weight"]},
    }
    norms = {"input_layernorm": "pre_attention_norm", "post_attention_layernorm": "pre_ffw_norm"}
    if config.model_type != "gemma":
        norms["post_attention_layernorm"] = "post_attention_norm"
        norms["pre_feedforward_layernorm"] = "pre_ffw_norm"
        norms["post_feedforward_layernorm"] = "post_ffw_norm"
    if config.model_type == "gemma3_text":
        norms |= {"self_attn.q_norm": "attn/_query_norm", "self_attn.k_norm": "attn/_key_norm"}
    for index in range(config.num_hidden_layers):
        at = f"model.layers.{index}."
        own = {k[len(at) : -len(".weight")]: v for k, v in state.items() if k.startswith(at)}
        q, k, v = (
            np.einsum(
                "nhd->ndh",
                own[f"self_attn.{x}_proj"].reshape(-1, config.head_dim, config.hidden_size),
            )
            for x in "qkv"
        )
        gating = np.stack([own["mlp.gate_proj"], own["mlp.up_proj"]])
        layer = {"attn/q_einsum": q, "attn/kv_einsum": np.stack([k, v])}
        layer = {"attn/qkv_einsum": np.stack([q, k, v])} if len(q) == len(k) else layer
        layer["attn/attn_vec_einsum"] = own["self_attn.o_proj"].T.reshape(
            len(q), config.head_dim, -1
        )
        layer["mlp/gating_einsum"] = gating if gating_transposed else gating.swapaxes(1, 2)
        layer["mlp/linear"] = own["mlp.down_proj"].T
        tree |= {f"layer_{index}/{name}": {"w": array.copy()} for name, array in layer.items()}
        tree |= {f"layer_{index}/{name}": {"scale": own[key]} for key, name in norms.items()}
    return {f"transformer/{name}": leaves for name, leaves in tree.items()}
