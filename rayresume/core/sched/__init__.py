"""Which positions of which sequences run in the next step.

`queues` decides which requests run. `scheduler` packs their positions into a `batch`, and takes the answers. `crashes`
finds a request that keeps crashing its stage.
"""
