"""Checks of one model, and comparisons of two, that name the place where something is wrong."""
