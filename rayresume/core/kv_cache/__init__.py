"""The bookkeeping of the KV cache: which sequence has which blocks. The tensors are on the stages.

The scheduler speaks to `cache_manager`. That keeps each sequence's block table in a `block_manager`, or in a
`window_manager` if the sequence attends only to a window. Both take their blocks from a `block_pool`.
"""
