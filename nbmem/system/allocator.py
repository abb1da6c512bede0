"""The C library's free lists."""


def trim_heap() -> None:
    """Hand freed memory back to the OS. Only glibc can."""
    import ctypes
    import sys

    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
