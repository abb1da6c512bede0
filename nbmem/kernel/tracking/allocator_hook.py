"""Refuses one huge allocation, which no signal could stop. The work is done in `_allocator.c`."""

import importlib
import os
import sys
from typing import Any

from nbmem.model.guard import Alarm, has_ample_swap, safety_margin
from nbmem.model.readings import Headroom
from nbmem.system.limits import Limits

_NUMPY_CORES = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")


class AllocatorHook:
    """Does nothing where the extension was not built."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._groups: object = None
        self._is_armed = False
        self._has_numpy = False
        self._ceiling: int | None = None
        try:
            self._native: Any = importlib.import_module("nbmem.kernel.tracking._allocator")
        except ImportError:
            self._native = None

    def describe(self) -> str:
        if self._native is None:
            return (
                "One huge allocation cannot be refused, because the allocator hook was not built: "
                "reinstall nbmem with a C compiler and Python's headers."
            )
        numpy = "and NumPy's" if self._has_numpy else "(and NumPy's, once it is imported)"
        return f"The allocator hook refuses a huge allocation of Python's {numpy} that cannot fit."

    def arm(self, checks_room: bool, ceiling: int | None) -> None:
        if self._native:
            if (groups := self._limits.limited_cgroups()) != self._groups:
                self._groups = groups
                self._configure()
            self._native.arm(checks_room, ceiling or 0)
            self._is_armed, self._ceiling = True, ceiling
            self.attach_to_numpy()

    def disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            self._native.arm(False, 0)

    def attach_to_numpy(self) -> None:
        """NumPy keeps its handler in a context variable, so each cell may need it again."""
        if self._is_armed:
            for name in _NUMPY_CORES:
                if api := getattr(sys.modules.get(name), "__dict__", {}).get("_ARRAY_API"):
                    self._has_numpy = self._native.attach_to_numpy(api)
                    return

    def take_refusal(self, start_size: int) -> Alarm | None:
        refusal = self._native and self._native.take_refusal()
        if not refusal:
            return None
        requested, available, committed, is_over_ceiling = refusal
        room = self._limits.enforced()
        if is_over_ceiling and self._ceiling:
            bound = self._ceiling - start_size
            return Alarm("bound", room, committed - start_size, 1, bound, requested)
        room = Headroom(room.limit, room.source, available)
        return Alarm("growing", room, committed - start_size, 1, None, requested)

    def _configure(self) -> None:
        room = self._limits.enforced()
        groups = [
            (limit, group.usage_file, group.stat_file, " ".join(group.reclaimable_names))
            for group, limit in self._limits.limited_cgroups()
        ]
        # Under Python's debug hooks or mimalloc, blocks are not malloc's, and cannot be sized.
        is_plain_malloc = not (
            sys.flags.dev_mode
            or os.environ.get("PYTHONMALLOC")
            or hasattr(sys, "gettotalrefcount")
            or "t" in getattr(sys, "abiflags", "")
        )
        swap = room.swap_free if has_ample_swap(room) else 0
        self._native.configure(groups, safety_margin(room.limit) // 4, swap, is_plain_malloc)
