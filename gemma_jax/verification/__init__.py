"""Checks of one model, and comparisons of two, that name the place where something is wrong."""

from gemma_jax.verification.report import Report
from gemma_jax.verification.run import verify

__all__ = ["Report", "verify"]
