"""gemma-jax beside its peers. Run each from the checkout: python -m benchmarks.generate --help."""
