"""Fine-tuning: LoRA or every weight, from a file of examples to an adapter or a model."""
