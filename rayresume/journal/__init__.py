"""The run directory: the store, the commit log and the activation records. No torch, no Ray."""
