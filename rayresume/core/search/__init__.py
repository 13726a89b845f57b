"""Requests whose sequences compete: beam search, and `choice` among labels.

`beams` and `labels` are the searches themselves, and know nothing of the engine. `search_request` and `label_request`
give each search the sequences that it needs.
"""
