"""The blocking interface that callers see, on top of the runtime."""
