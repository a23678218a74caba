import copy
import warnings

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import transformers

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import producers, tiny
from tests.producers import IDS, adapted, assert_matches, peft, saved, values

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::bitsandbytes")


@pytest.fixture(autouse=True)
def no_torch_compile():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def reference():
    """The library's AVX-512 kernel is only right for rows of whole blocks of 64."""
    return tiny.reference(intermediate_size=128)


@pytest.fixture(scope="module")
def base(reference, tmp_path_factory):
    return saved(reference, tmp_path_factory.mktemp("base"))


def quantized(folder, kind="nf4", double=False, dtype=torch.float32, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind} | settings
    settings |= {"bnb_4bit_use_double_quant": double, "bnb_4bit_compute_dtype": torch.float32}
    config = transformers.BitsAndBytesConfig(
        **({"load_in_8bit": True} if kind == "int8" else settings)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=config,
        dtype=dtype,
        attn_implementation="eager",
        device_map="cpu",
    )
    for module in model.modules():  # Or, on some CPUs, it would repack and compute in bfloat16.
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bit_checkpoints_give_the_librarys_logits(kind, double, base, tmp_path):
    model = quantized(base, kind, double)
    assert_matches(model, saved(model, tmp_path))


def test_blocks_that_run_across_rows_and_codes_stored_as_bfloat16_decode_exactly(tmp_path):
    plain = saved(tiny.reference().bfloat16(), tmp_path / "plain")
    model = quantized(plain, double=True, dtype=torch.bfloat16, bnb_4bit_quant_storage="bfloat16")
    ours = values(saved(model, tmp_path / "nf4"))["layers.1.mlp.down"]
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.quant_state.shape = torch.Size([1, 64 * 96])
    expected = bnb.dequantize_4bit(weight.data, weight.quant_state).float().reshape(64, 96)
    np.testing.assert_array_equal(ours, expected)

    one_row = torch.tensor(values(plain)["layers.1.mlp.down"]).reshape(1, -1)
    expected = bnb.dequantize_4bit(*bnb.quantize_4bit(one_row, quant_type="nf4")).reshape(64, 96)
    ours = values(plain, requantize_base="nf4")["layers.1.mlp.down"]
    np.testing.assert_array_equal(ours, expected)


def test_8_bit_checkpoints_give_the_logits_of_the_librarys_weights(reference, base, tmp_path):
    model, plain = quantized(base, "int8"), copy.deepcopy(reference)
    saved(model, tmp_path)
    for name, weight in model.named_parameters():
        if weight.dtype == torch.int8:
            plain.get_parameter(name).data = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert_matches(plain, tmp_path)
    tiled = {"model.layers.0.mlp.up_proj.weight_format": torch.tensor(2, dtype=torch.uint8)}
    producers.edit_tensors(tmp_path / "model.safetensors", lambda found: found | tiled)
    with pytest.raises(gj.GemmaJaxError, match="tiled"):
        gj.load(tmp_path)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_a_qlora_adapter_merges_on_either_base_and_the_choice_is_recorded(kind, base, tmp_path):
    lora = tmp_path / "lora"
    in_training = adapted(quantized(base, kind), lora)
    assert_matches(in_training, base, adapter=lora, requantize_base=kind)
    expected = tiny.reference_logits(in_training, IDS)
    assert tiny.logit_error(producers.logits(base, adapter=lora), expected) > 0.01

    convert(base, tmp_path / "plain", adapter=lora)
    convert(base, tmp_path / "trip", adapter=lora, requantize_base=kind, format="hf")
    assert gj.load(tmp_path / "plain").history == ({"adapter": "lora", "base": "unquantised"},)
    assert gj.load(tmp_path / "trip").history == (
        {"requantize_base": kind},
        {"adapter": "lora", "base": "4-bit"},
    )


def test_the_double_round_trip_has_the_librarys_scales(reference, base):
    weight = reference.model.layers[0].mlp.up_proj.weight.data
    expected = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, None, None, 64, True, "nf4"))
    for kind, low, high in (("nf4-double", 0.99, 1), ("nf4", 0, 0.2)):
        ours = values(base, requantize_base=kind)["layers.0.mlp.up"]
        # Its CPU kernel rounds through a table, which misses the nearest level 2 times in 1,000.
        assert low <= np.isclose(ours, expected, rtol=1e-6, atol=0).mean() <= high


def test_a_tiny_update_survives_in_float32_and_bfloat16_is_refused(reference, tmp_path):
    small = copy.deepcopy(reference)
    for weight in small.parameters():
        weight.data = torch.randn_like(weight) * 0.02
    model = quantized(saved(small, tmp_path / "plain"), dtype=torch.bfloat16)
    base, lora = saved(model, tmp_path / "nf4"), tmp_path / "lora"
    layer = adapted(model, lora, size=2e-5).base_model.model.model.layers[0].mlp.up_proj
    expected = layer.get_delta_weight("default").detach().numpy()
    assert 5e-6 < expected.std() < 2e-5
    with warnings.catch_warnings(action="error"):
        convert(base, tmp_path / "kept", adapter=lora)
    update = values(tmp_path / "kept")["layers.0.mlp.up"] - values(base)["layers.0.mlp.up"]
    np.testing.assert_allclose(update, expected, atol=1e-8)
    assert open_checkpoint(tmp_path / "kept").quantize is None
    with pytest.raises(gj.GemmaJaxError, match="bfloat16 loses most of the adapter's update"):
        convert(base, tmp_path / "lost", adapter=lora, dtype="bfloat16")
    with pytest.warns(UserWarning, match="bfloat16 loses most"):
        gj.load(base, adapter=lora, dtype="bfloat16", requantize_base="none")


def test_a_qlora_gemma1_saved_as_a_bfloat16_ckpt_converts_and_generates_as_peft_does(tmp_path):
    # 7B's proportions: as many key heads as query heads, which together are 4/3 of the width.
    shape = {"hidden_size": 192, "intermediate_size": 1536, "num_attention_heads": 16}
    original = tiny.reference("gemma", num_key_value_heads=16, num_hidden_layers=1, **shape)
    original.model.layers[0].mlp.down_proj.weight.data[3, :4] = torch.tensor([2.5, -4, 7, 3])
    model = quantized(saved(original, tmp_path / "base"), double=True)
    nf4, lora = saved(model, tmp_path / "nf4"), tmp_path / "lora"
    in_training = adapted(model, lora)
    trained_tokens = tiny.reference_greedy(in_training, IDS, 24)
    assert len(set(trained_tokens)) > 8
    assert trained_tokens != tiny.reference_greedy(model, IDS, 24)

    merged = peft.PeftModel.from_pretrained(
        model.dequantize(torch.float32), lora
    ).merge_and_unload()
    state = producers.gemma_pytorch_state(copy.deepcopy(merged).bfloat16())
    torch.save({"model_state_dict": state}, tmp_path / "merged.ckpt")
    for weight in merged.parameters():
        weight.data = weight.data.bfloat16().float()

    convert(tmp_path / "merged.ckpt", tmp_path / "out", config=nf4 / "config.json")
    ours = gj.load(tmp_path / "out", dtype="float32")
    assert ours.params.layers[0].mlp.down.max() > 6
    options = {"max_new_tokens": 24, "ignore_eos": True}
    assert ours.generate(IDS, **options).tokens == tiny.reference_greedy(merged, IDS, 24)
    assert gj.load(nf4, adapter=lora).generate(IDS, **options).tokens == trained_tokens
    assert gj.verify(nf4, tmp_path / "out", adapter=lora).sound
