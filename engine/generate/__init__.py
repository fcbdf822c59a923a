"""Code generation: kernels to LLVM IR, emitted as text, and LLVM IR to machine code.

| files | role |
| --- | --- |
| function_builder.py, vectors.py, access.py, loops.py | instructions, memory access and loops |
| elementwise.py, libm.py | the elementwise operations |
| maps.py, reductions.py, tiles.py, copies.py | the kinds of kernel |
| module_builder.py, parallel.py, driver.py | the call table, threads, and the loop over steps |
| jit.py, stack.py | compilation by llvmlite |

The IR is already vectorised, so LLVM runs no optimisation passes. The generated code calls no
external function, except the C math library on the slow paths of libm.py.
"""
