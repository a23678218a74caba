import gguf
import numpy as np
import pytest
import sentencepiece

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints.gguf.file import read_gguf_file
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from tests import producers, real, tiny
from tests.producers import assert_matches, values, write_gguf

KINDS = gguf.GGMLQuantizationType


def unscaled(family, **fields):
    """GGUF can't store a query scalar, so these have the usual one."""
    local = {"query_pre_attn_scalar": 16} if family in ("gemma2", "gemma3") else {}
    return tiny.reference(family, **local, **fields)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_gives_the_reference_logits(family, tmp_path):
    model = unscaled(family)
    assert_matches(model, write_gguf(model, tmp_path / "no-suffix"))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_norms_stored_as_one_and_a_quarter(family, tmp_path):
    def encode(name, array):
        return (np.full_like(array, 1.25), None) if "norm" in name else None

    found = values(write_gguf(unscaled(family), tmp_path / "m.gguf", encode=encode))
    norms = np.concatenate([array for name, array in found.items() if "norm" in name])
    assert set(norms) == {1.25 if family == "llama" else 0.25}


def test_every_type_that_the_package_dequantises_is_read_as_it_reads_it(tmp_path):
    model, rng = unscaled("gemma", intermediate_size=256), np.random.default_rng(0)
    kinds = [KINDS.F16, *gguf.quants._type_traits]
    assert len(kinds) > 20
    for kind in kinds:
        raw = rng.integers(0, 256, gguf.quant_shape_to_byte_shape((64, 256), kind), np.uint8)

        def encode(name, _, stored=(raw, kind)):
            return stored if name == "blk.1.ffn_down.weight" else None

        with np.errstate(all="ignore"):
            ours = values(write_gguf(model, tmp_path / "m.gguf", encode=encode))
            np.testing.assert_array_equal(ours["layers.1.mlp.down"], gguf.dequantize(raw, kind))


def test_missing_soft_caps_are_gemma2s_with_a_warning(tmp_path):
    model = unscaled("gemma2")
    absent = dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"])
    with pytest.warns(UserWarning, match="soft cap"):
        config = read_config(write_gguf(model, tmp_path / "m.gguf", absent))
    assert (config.attention_cap, config.logit_cap) == (50, 30)


def test_ollamas_keys_and_vision_tensors_are_understood(tmp_path):
    model = unscaled("gemma3")
    metadata = {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
    metadata |= {"attention.sliding_window_pattern": [True, False]}
    metadata |= {"attention.layer_norm_rms_epsilon": None}
    vision = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.norm.weight"], np.ones(4, np.float32))
    assert_matches(model, write_gguf(model, tmp_path / "m.gguf", metadata, extra=vision))


@pytest.mark.filterwarnings("ignore:The GGUF file has no")
@pytest.mark.parametrize(
    ("name", "scalar", "factor"),
    [("gemma2-9b", 256, 1), ("gemma2-27b", 144, 1), ("gemma3-27b", 168, 8)],
)
def test_the_shapes_of_a_release_give_what_is_not_stored(name, scalar, factor):
    from gemma_jax.checkpoints.gguf.read import _config
    from gemma_jax.checkpoints.tensor import Tensor

    preset = gj.ModelConfig.preset(name)
    sizes = {
        "block_count": preset.num_layers,
        "context_length": 8192,
        "embedding_length": preset.width,
        "feed_forward_length": preset.mlp_width,
        "attention.head_count": preset.num_heads,
        "attention.head_count_kv": preset.num_kv_heads,
        "attention.key_length": preset.head_dim,
    }
    metadata = {f"{preset.family}.{key}": size for key, size in sizes.items()}
    metadata["general.architecture"] = preset.family
    config = _config(metadata, {"token_embd.weight": Tensor("", (8, 8), None, None)}, None)
    assert (config.query_scalar, config.global_rope.factor) == (scalar, factor)


def test_the_tokenizer_and_template_come_from_inside(tmp_path):
    pieces = sentencepiece.SentencePieceProcessor(str(producers.DEMO / "tokenizer.model"))
    ids = range(pieces.vocab_size())
    tests = (pieces.is_unknown, 2), (pieces.is_control, 3), (pieces.is_byte, 6)
    vocabulary = {
        "model": "llama",
        "tokens": [pieces.id_to_piece(i) for i in ids],
        "scores": [pieces.get_score(i) for i in ids],
        "token_type": [next((kind for test, kind in tests if test(i)), 1) for i in ids],
        "eos_token_id": 1,
        "eot_token_id": 9,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata["tokenizer.chat_template"] = "{{ messages[0].content }}"
    path = write_gguf(unscaled("gemma", vocab_size=512), tmp_path / "m.gguf", metadata)
    convert(path, tmp_path / "out")
    for checkpoint in map(open_checkpoint, (path, tmp_path / "out")):
        assert checkpoint.tokenizer.encode("one  two 篇") == pieces.encode("one  two 篇")
        assert checkpoint.tokenizer.chat_template == "{{ messages[0].content }}"
        assert checkpoint.stop_ids == (1, 9, 6)


@pytest.mark.parametrize(
    ("metadata", "extra", "named"),
    [
        ({"rope.scaling.type": "yarn"}, {}, "yarn"),
        ({"split.count": 2}, {}, "gguf-split"),
        ({"block_count": None}, {}, "block_count"),
        ({}, {"blk.0.attn_q.bias": np.ones(128, np.float32)}, r"attn_q\.bias"),
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, dtype=np.float32)}, "rope_freqs"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(metadata, extra, named, tmp_path):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(write_gguf(unscaled("gemma"), tmp_path / "m.gguf", metadata, extra=extra))


def test_our_parser_agrees_with_the_packages(tmp_path):
    path = write_gguf(
        unscaled("gemma2"), tmp_path / "m.gguf", {"a": ["é", ""], "b": [0.5], "c": True}
    )
    theirs = {k: v.contents() for k, v in gguf.GGUFReader(path).fields.items() if "GGUF" not in k}
    theirs["gemma2.attention.layer_norm_rms_epsilon"] = 1e-6  # We undo its rounding to float32.
    assert read_gguf_file(path)[0] == theirs


@pytest.mark.optimized
@pytest.mark.slow
def test_the_real_gemma3_gives_the_ids_and_text_that_transformers_does():
    model = gj.load(real.gemma3_gguf(), dtype="float32")
    assert model.config == gj.ModelConfig.preset("gemma3-270m")
    prompts = ["The capital of France is", "def fibonacci(n):"]
    assert [model.encode(prompt) for prompt in prompts] == [
        [2, 818, 5279, 529, 7001, 563],
        [2, 2063, 10779, 78113, 236769, 236749, 1473],
    ]
    assert [out.text for out in model.generate(prompts, max_new_tokens=24)] == [
        " the capital of the country of France. It is the largest city in France and the second "
        "largest city in Europe. It",
        "\n    if n == 0:\n        return 0\n    elif n == 1:\n        return",
    ]
    assert set(model.stop_ids) == {1, 106}
    assert [model.tokenizer.piece(i) for i in model.tokenizer.encode("<table>    x")] == [
        "<table>",
        "▁▁▁▁",
        "x",
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", None),
        ("embedding_length", "wide"),
        ("feed_forward_length", 0),
        ("context_length", -1),
        ("attention.head_count", 0),
        ("attention.head_count_kv", 3),
        ("attention.key_length", 7),
        ("attention.layer_norm_rms_epsilon", -1.0),
        ("attention.sliding_window", "short"),
        ("final_logit_softcapping", -1.0),
        ("rope.freq_base", 0.0),
        ("rope.scaling.factor", -2.0),
        ("rope.scaling.attn_factor", 1.2),
        ("tokenizer.ggml.eos_token_id", "<eos>"),
    ],
)
def test_a_bad_or_unknown_key_is_refused_by_file_and_key(key, value, reference, tmp_path):
    path = write_gguf(reference, tmp_path / "m.gguf", {key: value})
    with pytest.raises(gj.GemmaJaxError, match=rf"m\.gguf: .*{key}"):
        read_config(path)
