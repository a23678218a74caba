"""Have compressed-tensors quantise, pack and unpack a tiny Gemma 2. The files are from its 0.21.0.

It needs the compressed-tensors package, which the tests do not. `symmetric` has the scheme of
Google's `-qat-w4a16-ct` releases, and `asymmetric` has zero points and a scale for each row.
"""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

FOLDER = Path(__file__).parent / "compressed-tensors"
SCHEMES = {
    "symmetric": {"strategy": "group", "group_size": 32, "symmetric": True},
    "asymmetric": {"strategy": "channel", "symmetric": False},
}


def tiny_model():
    config = transformers.Gemma2Config(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
    )
    model = transformers.Gemma2ForCausalLM(config)
    for weight in model.parameters():
        weight.data = 0.2 * torch.randn_like(weight)
    return model.to(torch.bfloat16)


def write(folder, scheme):
    model = tiny_model()
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", **scheme}}
    config = QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    projections = {name: m for name, m in model.named_modules() if name.endswith("_proj")}
    for linear in projections.values():
        groups = linear.weight.reshape(*linear.weight_scale.shape, -1)
        bounds = groups.amin(-1), groups.amax(-1)
        scales, zeros = calculate_qparams(*bounds, linear.quantization_scheme.weights)
        linear.weight_scale.copy_(scales)
        linear.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    state = {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    compressor.decompress_model(model)
    expected = {name: linear.weight.float().numpy() for name, linear in projections.items()}
    np.savez_compressed(folder / "weights.npz", **expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for name, scheme in SCHEMES.items():
            write(FOLDER / name, scheme)
