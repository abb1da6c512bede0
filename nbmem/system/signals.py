"""Who handles a signal. Unlike `signal.getsignal`, this sees a handler set from C, like a JVM's."""

import ctypes

_UNHANDLED = (0, 1)  # SIG_DFL and SIG_IGN

handler_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)


def is_signal_caught(number: int) -> bool:
    return handler_address(number) not in _UNHANDLED
