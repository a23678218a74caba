"""Hugging Face folders: their config, their containers, and reading and writing them."""
