"""Compiled CPU kernels, for work where a framework's dispatch costs more than the arithmetic.

- `kernels`: the decorators `kernel`, `inner` and `inlined`, arrays for kernels, and `run_on_all_cores`.
- `vector_rows`: SIMD along one row of a small matrix.
- `vector_math`: SIMD across a batch, which runs a scalar formula on many samples at once.
- `threads`: `map_blocks` and `single_threaded_blas`. It alone does not import Numba, which is slow to load.
- `cache`, `fingerprint` and `llvm` are what those are built on.
"""
