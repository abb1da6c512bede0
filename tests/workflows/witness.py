"""What a kernel and its workers really have, read from outside with nothing left in caches."""

import time

import psutil

RELEASE = """
import ctypes, gc, sys
gc.collect()
if "pyarrow" in sys.modules: sys.modules["pyarrow"].default_memory_pool().release_unused()
ctypes.CDLL(None).malloc_trim(0)
"""


def settled_size(notebook):
    """Waits for the allocators of Polars and DuckDB, which give pages back a while later."""
    sizes = []
    is_slow = notebook.evaluate("'polars' in __import__('sys').modules")
    while len(sizes) < (4 if is_slow else 1) or max(sizes[-4:]) - sizes[-1] > 2**21:
        time.sleep(0.5 * bool(sizes))
        notebook.run(f"exec({RELEASE!r}, {{}})", silent=True)
        kernel = psutil.Process(notebook.pid)
        tree = [kernel, *kernel.children(recursive=True)]
        sizes.append(sum(_without_code(process) for process in tree))
    return sizes[-1]


def _without_code(process):
    """A library's code is paged in as it is first used, and is nothing that a notebook keeps."""
    return sum(m.pss if ".so" not in m.path else m.anonymous for m in process.memory_maps())


def returned_by(notebook, code):
    before = settled_size(notebook)
    notebook.run(code)
    return before - settled_size(notebook)


def top(notebook):
    return {
        holder["name"]: holder for holder in notebook.evaluate("[h.to_dict() for h in nbmem.top()]")
    }
