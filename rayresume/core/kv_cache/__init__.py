"""The bookkeeping of the KV cache: which sequence has which blocks. The tensors are on the stages."""
