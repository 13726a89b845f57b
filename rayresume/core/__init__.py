"""The engine's logic, as plain data and functions. Nothing here imports torch or Ray, or touches storage.

A good order in which to read it:

1. `request_state`: a request and its sequences.
2. `sched/`: which requests run, and which of their positions go into the next batch.
3. `kv_cache/`: which sequence has which blocks.
4. `messages` and `runner`: what the engine sends to a stage, and what a stage asks of its model runner.
5. `recovery`: what each stage must run again after it has lost a cache.
"""
