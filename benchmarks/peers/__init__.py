"""rayresume against the strongest CPU engines. `__main__` says how to run it."""
