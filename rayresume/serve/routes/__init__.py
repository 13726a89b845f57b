"""The HTTP endpoints, with a file for each protocol."""
