"""One stage of a transformers model, in a plain process. No Ray."""
