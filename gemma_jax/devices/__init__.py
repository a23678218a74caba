"""Which devices a model goes on, whether it fits, and how fast it can be there."""
