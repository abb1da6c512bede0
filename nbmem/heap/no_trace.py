"""Keeps a walk from disturbing the process that it looks at."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nbmem.heap import frames

P = ParamSpec("P")
T = TypeVar("T")


def leaves_no_trace(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a heap walk, so that no collection runs and no interrupt keeps objects alive."""

    @functools.wraps(function)
    def walking(*arguments: P.args, **options: P.kwargs) -> T:
        # The walk's allocations would set off collections, which are slow and run finalizers.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return function(*arguments, **options)
        except BaseException as error:
            frames.clear([entry.tb_frame for entry in frames.entries(error.__traceback__)])
            raise
        finally:
            if was_collecting:
                gc.enable()

    return walking
