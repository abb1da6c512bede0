"""What the allocator hook costs: python -m benchmarks.hook

Two kernels differ by more than that, so one process takes turns with the hook and without it.
"""

import contextvars
import ctypes
import statistics
import timeit

import numpy as np

from benchmarks.kernels import print_table
from nbmem.kernel.guard.allocator_hook import AllocatorHook
from nbmem.system.limits import Limits

RAW_DOMAIN = 0
WORK = {
    "`bytes` of 1 kB": ("b'x' * size", 1000, 20_000),
    "Lists of 1,000": ("[None] * size", 1000, 2000),
    "`np.empty` of 16 kB": ("np.empty(size)", 2000, 10_000),
    "Arithmetic on 16 kB arrays": ("small * 2 + small", 0, 1000),
    "`np.ones` of 40 MB": ("np.ones(size)", 5_000_000, 1),
}


def raw_allocator():
    functions = (ctypes.c_void_p * 5)()
    ctypes.pythonapi.PyMem_GetAllocator(RAW_DOMAIN, functions)
    return functions


def rows():
    # NumPy keeps its handler in a context variable.
    plain = contextvars.copy_context(), raw_allocator()
    AllocatorHook(Limits()).arm(checks_room=True, ceiling=None)
    hooked = contextvars.copy_context(), raw_allocator()
    assert hooked[1][:] != plain[1][:], "the hook was not built"
    for name, (statement, size, count) in WORK.items():
        timer = timeit.Timer(statement, globals={"np": np, "size": size, "small": np.ones(2000)})
        times = []
        for _ in range(500):
            for context, allocator in (plain, hooked, hooked, plain):
                ctypes.pythonapi.PyMem_SetAllocator(RAW_DOMAIN, allocator)
                times.append(context.run(timer.timeit, count))
        turns = zip(*[iter(times)] * 4, strict=True)
        ratio = statistics.median((b + c) / (a + d) for a, b, c, d in turns)
        yield name, f"{statistics.median(times) / count * 1e9:,.0f} ns", f"{ratio:.3f}"


if __name__ == "__main__":
    print_table(["Nothing but", "Each", "Times without the hook"], rows())
