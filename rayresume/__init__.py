"""LLM inference on machines that fail."""
