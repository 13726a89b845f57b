"""Arithmetic on a model's sizes: where to cut it, how much memory it takes, and how large a batch may be."""
