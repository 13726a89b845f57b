"""`resumable()`: any torch module continues its interrupted forward pass. No Ray.

`block` intercepts module calls and hands them to the `recorder`. It takes a `snapshot` of all that a call can reach,
before and after; `effects` turns the difference into a record, `records` stores it, and `replay` applies it.
"""
