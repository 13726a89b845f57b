"""A model's files, and the weights of some of its layers."""
