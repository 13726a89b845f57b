"""What a stage puts into a transformers model in place of its own attention, state and adapters."""
