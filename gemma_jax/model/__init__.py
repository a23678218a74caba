"""The decoder: pure functions, no I/O."""
