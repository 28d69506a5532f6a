"""Compiled CPU kernels, for work where a framework's dispatch costs more than the arithmetic.

- `kernels`: the decorators `kernel`, `inner` and `inlined`, arrays for kernels, and `run_on_all_cores`.
- `vector_rows`: SIMD along one row of a small matrix.
- `vector_math`: SIMD across a batch, which runs a scalar formula on many samples at once.
- `threads`: `map_blocks` and `single_threaded_blas`.

Those are built on:

- `tiers`, which sends a call to the `interpreter` or to the `compiler`, and `linking`, which serves both.
- `cache` and `fingerprint`, which keep machine code on disk.
- `llvm` and `row_intrinsics`, which emit vector instructions.
"""
