"""The pointer in a `PyCapsule`, through which libraries export their buffers."""

import ctypes

_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def pointer_in(capsule: object, name: bytes) -> int:
    """Returns the capsule's pointer, which is valid for as long as the capsule lives."""
    return int(_get_pointer(capsule, name))
