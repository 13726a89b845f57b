"""Where a model's layers are, and how to run only some of them."""
