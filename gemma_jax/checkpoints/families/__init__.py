"""What the formats leave unsaid, or say oddly, about each family of models: one file a family."""

from gemma_jax.checkpoints.families.family import Family
from gemma_jax.checkpoints.families.gemma import Gemma, Gemma2, Gemma3
from gemma_jax.checkpoints.families.gemma4 import EmbeddingGemma2, Gemma4
from gemma_jax.checkpoints.families.llama import Llama

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Gemma(), Gemma2(), Gemma3(), Gemma4(), EmbeddingGemma2(), Llama())
}

__all__ = ["FAMILIES", "Family"]
