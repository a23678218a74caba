"""The gemma-jax command. Each verb is a module with `add_arguments(parser)` and `run(args)`."""
