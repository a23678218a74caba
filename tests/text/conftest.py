"""Small tokenizers made by their own libraries, and the real ones."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from hypothesis import strategies as st

from gemma_jax.text.tokenizer import load_tokenizer
from tests import real

WORDS = (
    "the quick brown fox jumps over a lazy dog user model def return naïve 日本語 42 end of turn"
)
GEMMA_STYLE = {
    "add_dummy_prefix": False,
    **{f"{role}_id": i for i, role in enumerate(["pad", "eos", "bos", "unk"])},
    "bos_piece": "<bos>",
    "eos_piece": "<eos>",
    "user_defined_symbols": ["<start_of_turn>", "<end_of_turn>", "\n", "▁▁", "▁▁▁▁", "<table>"],
}


def train(folder, **options):
    rng, model = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(WORDS.split(), k=8)) for _ in range(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


@pytest.fixture(scope="session")
def gemma_model(tmp_path_factory):
    """A folder with only a tokenizer.model, trained with Gemma's settings."""
    return train(tmp_path_factory.mktemp("gemma_model"), **GEMMA_STYLE)


@pytest.fixture(scope="session")
def llama_model(tmp_path_factory):
    """The same with Llama 2's settings, which imply a space before the text."""
    return train(tmp_path_factory.mktemp("llama_model"))


@pytest.fixture(scope="session")
def gemma_json(gemma_model, tmp_path_factory):
    """`gemma_model` as transformers converts and saves it."""
    import transformers

    folder = tmp_path_factory.mktemp("gemma_json")
    converted = transformers.GemmaTokenizer.from_pretrained(gemma_model, add_bos_token=True)
    converted.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return folder


@pytest.fixture(scope="session")
def smollm():
    return Path(snapshot_download(real.SMOLLM, allow_patterns=["*token*.json"]))


@pytest.fixture(
    scope="session",
    params=[
        "gemma_model",
        "gemma_json",
        "llama_model",
        pytest.param("smollm", marks=pytest.mark.slow),
    ],
)
def tokenizer(request):
    return load_tokenizer(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def gemma3():
    """The real vocabulary of 262,144 pieces, from the real GGUF file."""
    from gemma_jax.checkpoints.resolve import open_checkpoint

    return open_checkpoint(real.gemma3_gguf()).tokenizer


@pytest.fixture(scope="session")
def texts():
    """Words, runs of spaces, markup, Japanese, emoji and arbitrary characters, run together."""
    parts = [*WORDS.split(), " ", "  ", "     ", "\n", "\n\n", "\t", "<table>", "篇", "🦩", "2024"]
    anything = st.characters(codec="utf-8", exclude_characters="▁")
    return st.lists(st.sampled_from(parts) | anything, max_size=20).map("".join)
