"""The CPU kernels, which Numba compiles.

Their sums are float32, and they are batch-invariant: a row gets the same bits in any batch and on any number of
threads. Floating-point addition is not associative, so every sum has one fixed order. Threads and tiles divide the
outputs among themselves, and never divide a sum.

Start with `product.py`, the matrix product that `linear.py` and then `attention.py` are built on. `layer.py` joins
those two and `rowwise.py` into whole transformer layers.

All the files follow these conventions:

- A kernel takes a tensor as its address, a plain integer, and checks nothing. The caller keeps the tensor alive.
- Addresses count bytes, so `4 * n` is n floats. The address 0 stands for an optional tensor that is absent.
- A function with the parameters `(part, parts, job)` does one of `parts` shares of a job. See `thread_pool.py`.
- An `@intrinsic` writes LLVM instructions while Numba compiles its caller. There, `b` is llvmlite's `IRBuilder`, and
  a Python loop is unrolled.
"""
