"""A stage as a `torch.export` program."""
