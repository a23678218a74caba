"""Tokenizers, chat templates, tool calls and constrained decoding."""
