"""A transformers model: its files, its split into stages, the check of that split, and fusion."""
