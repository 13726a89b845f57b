"""`resumable()`: any torch module continues its interrupted forward pass. No Ray.

`block` intercepts module calls and hands them to the `recorder`. That takes a `snapshot` of all that a call can reach,
before and after it. `effects` turns the difference into a record, `records` stores it, and `replay` applies it.

Some words that the package uses:

- A **pass** is an outermost call, one that is not inside another intercepted call.
- A **step** is a pass of `generate` that quickly follows another, with only transformers' own code in between. The
  checks that the model is unchanged are **put off** for a step, and made before its record is saved.
- A **node** describes one object in a snapshot.
- A call's **address** is the name of its record.
"""
