"""Orbax checkpoints: our own format, and Google's."""
