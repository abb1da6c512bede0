"""PyTorch's own record of what its CUDA allocator did, switched on for a while."""

import bisect
import itertools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

_ENTRIES_WITH_STACKS = 100_000  # PyTorch's advice, for a file that its viewer can open
_ENTRIES_WITHOUT = 20_000  # reading them back takes 2 µs each
_SIGNS = {"alloc": 1, "free_requested": -1}
_BLOCK = 512
_ENTRIES_FOR_A_BLOCK = 3
_READING_SHARE, _FREE_READING_SECONDS = 0.05, 1.0

_recording: list["AllocatorHistory"] = []
"""Those that share the recording, which ends with the last of them."""


class AllocatorHistory:
    """Records allocations once the user's code starts CUDA. The user's own recording goes on."""

    def __init__(self, with_stacks: bool, entries: int = _ENTRIES_WITHOUT) -> None:
        self._entries = _ENTRIES_WITH_STACKS if with_stacks else entries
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
            _recording.remove(self)
            if not _recording and not _is_used_by_notebook():
                self._torch.cuda.memory._record_memory_history(enabled=None)

    @property
    def is_recording(self) -> bool:
        return self._is_ours

    def hand_over_if_taken(self, snapshot: dict[str, Any]) -> None:
        """Stacks that nbmem did not ask for mean that the user has begun a recording since."""
        has_stacks = any(e.get("frames") for trace in snapshot["device_traces"] for e in trace[-9:])
        if has_stacks and not any(history._with_stacks for history in _recording):
            while _recording:
                _recording.pop()._is_ours = False

    def snapshot(self) -> dict[str, Any] | None:
        """What PyTorch's viewer reads. None if CUDA is not in use."""
        if self._torch is None or not self._torch.cuda.is_initialized():
            return None
        snapshot: dict[str, Any] = self._torch.cuda.memory._snapshot()
        return snapshot

    def latest(self, ordinal: int, allocations: int, frees: int) -> list[tuple[int, int]] | None:
        """Returns the last so many events, as addresses and signed sizes, if all are on record."""
        snapshot = self.snapshot()
        entries = snapshot["device_traces"][ordinal] if snapshot else ()
        events = [
            (e["addr"], _SIGNS[e["action"]] * e["size"]) for e in entries if e["action"] in _SIGNS
        ]
        return events[-allocations - frees :] if 0 < allocations + frees <= len(events) else None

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
        return max((history._entries for history in _recording), default=_ENTRIES_WITHOUT)

    def _record(self) -> None:
        # This runs inside PyTorch's start-up, where an error would fail the user's call.
        is_enabled = getattr(self._torch._C, "_cuda_isHistoryEnabled", None)
        try:
            if self._is_wanted and is_enabled and (_recording or not is_enabled()):
                if self._with_stacks or not _recording:
                    self._torch.cuda.memory._record_memory_history(
                        context="all" if self._with_stacks else None,
                        stacks="python",
                        max_entries=self._entries,
                    )
                self._is_ours = True
                _recording.append(self)
        except (RuntimeError, TypeError):
            pass  # the cudaMallocAsync backend and old versions keep no history


def _is_used_by_notebook() -> bool:
    """PyTorch does not tell whose recording is on, and the user's must go on."""
    cells = vars(sys.modules["__main__"]).get("_ih")
    return type(cells) is list and any("record_memory_history" in cell for cell in cells[-1:])


class ExactPeaks:
    """Each device's peak over a span, where an earlier peak hides it from PyTorch's counter."""

    def __init__(self, ordinals: Sequence[int]) -> None:
        self.peaks = dict.fromkeys(ordinals, 0)
        self.exact = set(ordinals)
        self._history = AllocatorHistory(with_stacks=False)
        self._history.start()
        self._read_up_to = self._counts()
        self._since, self._seconds_reading = time.monotonic(), 0.0

    def poll(self) -> None:
        """Reads the history before it wraps, as long as that stays a small part of the time."""
        behind = max(count - self._read_up_to[n] for n, count in self._counts().items())
        allowed = _FREE_READING_SECONDS + (time.monotonic() - self._since) * _READING_SHARE
        if behind * _ENTRIES_FOR_A_BLOCK > _ENTRIES_WITHOUT / 3 and self._seconds_reading < allowed:
            self.read()

    def read(self) -> None:
        started, before = time.monotonic(), self._counts()
        if before == self._read_up_to and self._history.is_recording:
            return
        if not self._history.is_recording or not (snapshot := self._history.snapshot()):
            self.exact.clear()
            return
        self._history.hand_over_if_taken(snapshot)
        for ordinal, count in self._counts().items():
            segments = (s for s in snapshot["segments"] if s["device"] == ordinal)
            level = sum(segment["allocated_size"] for segment in segments)
            left, peak = count - self._read_up_to[ordinal], max(level, self.peaks[ordinal])
            for entry in reversed(snapshot["device_traces"][ordinal]):
                if left <= 0:
                    break
                if sign := _SIGNS.get(entry["action"]):
                    peak, left = max(peak, level) if sign > 0 else peak, left - (sign > 0)
                    level -= sign * -(-entry["size"] // _BLOCK) * _BLOCK
            self.peaks[ordinal] = peak
            if left > count - before[ordinal]:  # older entries had been overwritten
                self.exact.discard(ordinal)
        self._read_up_to = before
        self._seconds_reading += time.monotonic() - started

    def stop(self) -> None:
        self._history.stop()

    def _counts(self) -> dict[int, int]:
        read_stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict
        return {n: read_stats(n)["allocation"]["all"]["allocated"] for n in self.peaks}
