"""Gemma in pure-functional JAX."""
