"""Objects that may hold memory which no walk can see: a native type, or a handle to one."""

import ctypes
import re
import sys
import weakref

from nbmem.heap.safe_inspect import class_dict, class_flags, class_name, module_of, mro

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_TP_DEALLOC = 52
_DEALLOC_OF_PYTHON_CLASSES = _get_slot(type("Plain", (), {}), _TP_DEALLOC)

_NATIVE_IN_THE_STANDARD_LIBRARY = ("sqlite3", "ctypes", "_ctypes", "zlib", "_bz2", "_lzma")
# Their data has readers. What is left, such as dtypes, is everywhere and would get the blame.
_ALREADY_READ = re.compile(
    r"(numpy|pandas|torch|matplotlib|kiwisolver|PIL|jax|jaxlib|tensorflow|cupy|zmq|pyarrow\.lib"
    r"|_?polars\w*|_cython_\w+|pydantic_core|traitlets|ipywidgets|ipykernel|IPython)(\.|$)"
)
_CODE = re.compile(r"(?i)function|funcptr|method|memoryview|^Py(DataFrame|LazyFrame|Series|Expr)$")
_RELEASING_METHODS = ("__del__", "close", "free", "release", "destroy", "dispose")
_IS_HEAP_TYPE = 1 << 9


def is_opaque(example: object) -> bool:
    """Judges a type by one of its instances."""
    kind = type(example)
    if class_name(kind) == "PyCapsule":
        return True
    bases = [base for base in mro(kind) if _is_unknown(base)]
    if issubclass(kind, (type, BaseException)) or not bases or _CODE.search(class_name(kind)):
        return False
    return any(
        _get_slot(ctypes.py_object(base), _TP_DEALLOC) != _DEALLOC_OF_PYTHON_CLASSES
        or not class_dict(base).keys().isdisjoint(_RELEASING_METHODS)
        for base in bases
    ) or any(
        type(reference) is weakref.ref and type(reference.__callback__) is weakref.finalize
        for reference in weakref.getweakrefs(example)
    )


def _is_unknown(base: type) -> bool:
    module = module_of(base)
    package = module.partition(".")[0]
    if _ALREADY_READ.match(module):
        return False
    if package == "builtins":  # where PyO3 leaves its classes, which unlike Python's are heap types
        return bool(class_flags(base) & _IS_HEAP_TYPE)
    return package not in sys.stdlib_module_names or package in _NATIVE_IN_THE_STANDARD_LIBRARY
