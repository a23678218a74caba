"""The training methods. Each file says how its rows are read and batched, and what its loss is."""
