"""PyTorch's own record of what its CUDA allocator did, switched on for one cell."""

import bisect
import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any

_ENTRIES_WITH_STACKS = 100_000  # PyTorch's advice, for a file that its viewer can open
_ENTRIES_WITHOUT = 20_000  # reading them back takes 2 µs each
_SIGNS = {"alloc": 1, "free_requested": -1}


class AllocatorHistory:
    """Records allocations once the user's code starts CUDA. The user's own recording goes on."""

    def __init__(self, with_stacks: bool) -> None:
        self._with_stacks = with_stacks
        self._torch: Any = None
        self._is_wanted = True
        self._is_ours = False
        self._pid = os.getpid()

    def start(self) -> None:
        """Arranges the recording. Call it again until PyTorch has been imported."""
        torch = sys.modules.get("torch")
        if self._torch is None and hasattr(torch, "cuda"):
            self._torch = torch
            self._torch.cuda._lazy_call(self._record)

    def stop(self) -> None:
        self._is_wanted = False
        if self._is_ours and os.getpid() == self._pid:
            self._is_ours = False
            self._torch.cuda.memory._record_memory_history(enabled=None)

    def snapshot(self) -> dict[str, Any] | None:
        """What PyTorch's viewer reads. None if CUDA is not in use."""
        if self._torch is None or not self._torch.cuda.is_initialized():
            return None
        snapshot: dict[str, Any] = self._torch.cuda.memory._snapshot()
        return snapshot

    def peaks(self, windows: Sequence[tuple[float, float]]) -> list[int | None]:
        """How far allocations rose in each stretch of time; None if that is not on record."""
        snapshot = self.snapshot() if windows and self._is_ours else None
        entries = itertools.chain.from_iterable(snapshot["device_traces"] if snapshot else ())
        events = sorted(
            (
                (entry["time_us"] / 1e6, _SIGNS[entry["action"]] * entry["size"])
                for entry in entries
                if entry["action"] in _SIGNS and "time_us" in entry
            ),
            key=lambda event: event[0],
        )
        times, changes = [time for time, _ in events], [change for _, change in events]
        traces = snapshot["device_traces"] if snapshot else ()
        has_wrapped = any(len(trace) >= self._max_entries for trace in traces)
        peaks: list[int | None] = []
        for start, end in windows:
            first, last = bisect.bisect(times, start), bisect.bisect(times, end)
            is_whole = first < last and (first > 0 or not has_wrapped)
            peaks.append(max(itertools.accumulate(changes[first:last])) if is_whole else None)
        return peaks

    @property
    def _max_entries(self) -> int:
        return _ENTRIES_WITH_STACKS if self._with_stacks else _ENTRIES_WITHOUT

    def _record(self) -> None:
        # This runs inside PyTorch's start-up, where an error would fail the user's call.
        is_enabled = getattr(self._torch._C, "_cuda_isHistoryEnabled", None)
        try:
            if self._is_wanted and is_enabled and not is_enabled():
                self._torch.cuda.memory._record_memory_history(
                    context="all" if self._with_stacks else None,
                    stacks="python",
                    max_entries=self._max_entries,
                )
                self._is_ours = True
        except (RuntimeError, TypeError):
            pass  # the cudaMallocAsync backend and old versions keep no history
