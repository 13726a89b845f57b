"""Requests whose sequences compete: beam search, and `choice` among labels."""
