"""The optimiser: from traces to lists of kernel calls on one memory arena.

pipeline.py runs the passes that rewrite the IR: lookahead.py, simplify.py, rollback.py, and
transposes.py, which realises the memory layouts that layout.py chooses by the cost model of
costs.py. Then fuse.py groups the nodes into loops, and schedule.py assigns each array a buffer
(allocator.py) and each loop a kernel (kernels.py).
"""
