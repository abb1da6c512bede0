"""After a cell: raise its flags, explain its error, and show what matters."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nbmem.kernel.faults import FaultBoundary
from nbmem.model.sizes import MIB

if TYPE_CHECKING:
    from nbmem.kernel.guard.guard import Guard
    from nbmem.kernel.interface.memwatch import Memwatch
    from nbmem.kernel.session import Session
    from nbmem.model.cells import CellRecord
    from nbmem.model.explanation import Explanation
    from nbmem.model.findings import Finding
    from nbmem.model.guard import Alarm
    from nbmem.model.holders import Growth

_MAX_STREAKS = 200

_FLAGGING = FaultBoundary("flagging a cell")
_WALKING = FaultBoundary("looking for what holds memory")
_EXPLAINING = FaultBoundary("explaining an error")
_SHOWING = FaultBoundary("showing a result")


class _Streak(NamedTuple):
    """The latest runs of a cell that kept something on all of them."""

    runs: tuple[CellRecord, ...] = ()
    free_in_malloc: int | None = None


class Review:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._streaks: dict[str, _Streak] = {}
        self._previous: CellRecord | None = None
        self._workers = 0

    def conclude(
        self,
        record: CellRecord,
        error: BaseException | None,
        guard: Guard,
        memwatch: Memwatch | None,
    ) -> CellRecord:
        flags: tuple[Finding, ...] = ()
        alarm, explanation = guard.take_alarm(), None
        with _FLAGGING:
            flags = self._flags(record)
        with _WALKING:
            if self._session.holders and (held := self._session.holders.after_cell(record)):
                flags += (held,)
        if error is not None:
            with _EXPLAINING:
                explanation = self._explain(record, error, alarm)
        if alarm and alarm.strike and explanation:
            flags = ()  # they told of frames that have since been released
        elif alarm:
            from nbmem.diagnosis.guard import alarm_finding

            if alarm.strike:  # the cell swallowed it
                flags += (alarm_finding(alarm),)
            else:  # a warning, which was shown when it came
                record = replace(record, findings=(alarm_finding(alarm),))
        if kills := guard.take_kills():
            from nbmem.diagnosis.guard import kills_finding

            with _SHOWING:
                self._session.publish("warning", ended := kills_finding(kills))
                self._session.show(ended)
            record = replace(record, findings=(*record.findings, ended))
        if flags or explanation:
            found = explanation.findings if explanation else ()
            record = replace(record, findings=(*found, *flags, *record.findings))
        if flags or explanation or memwatch:
            with _SHOWING:
                record = self._show(record, flags, explanation, memwatch)
        return record

    def _flags(self, record: CellRecord) -> tuple[Finding, ...]:
        previous, self._previous = self._previous, record
        key = record.cell_id or record.source
        earlier = self._streaks.pop(key, _Streak())
        workers_before, self._workers = self._workers, self._session.meter.workers()
        if not _has_moved(record, workers_before):
            return ()
        from nbmem.diagnosis import flags

        settings = self._session.settings
        streak = self._streaks[key] = _extend(earlier, record, settings.rerun_count)
        if len(self._streaks) > _MAX_STREAKS:
            del self._streaks[next(iter(self._streaks))]
        room = self._session.limits.read(record.ram.after + self._workers)
        thresholds = flags.Thresholds(
            *[getattr(settings, name) for name in flags.Thresholds._fields]
        )
        facts = flags.CellFacts(
            streak.runs,
            previous,
            (workers_before, self._workers),
            self._session.meter.passing_files,
            _left_in_malloc(earlier, streak),
            room,
            thresholds,
        )
        if not flags.raise_flags(facts, None):
            return ()
        return flags.raise_flags(facts, self._culprits(record))

    def _culprits(self, record: CellRecord) -> tuple[Growth, ...]:
        with _WALKING:
            if self._session.holders:
                return self._session.holders.culprits(record)
        return ()

    def _explain(
        self, record: CellRecord, error: BaseException, alarm: Alarm | None
    ) -> Explanation | None:
        explanation = None
        with _EXPLAINING:
            from nbmem.kernel.oom import explaining

            if explaining.is_memory_error(error):
                explanation = explaining.explain_error(self._session, error, record)
        if alarm and alarm.strike and alarm.was_raised:
            from nbmem.diagnosis.guard import explain_stop
            from nbmem.kernel.guard import errors
            from nbmem.kernel.holders import freeing, shell_caches

            if errors.is_stop(error) or errors.is_cancellation(error):
                line = errors.line_in_cell(error, shell_caches.namespace(self._session.shell))
                culprits, module = self._culprits(record), errors.unfinished_import(error)
                explanation = explain_stop(alarm, record, line, culprits, explanation, module)
                freeing.release_frames(error)
        if explanation:
            self._session.last_explanation = explanation
            self._session.publish("explanation", explanation)
        return explanation

    def _show(
        self,
        record: CellRecord,
        flags: tuple[Finding, ...],
        explanation: Explanation | None,
        memwatch: Memwatch | None,
    ) -> CellRecord:
        from nbmem.kernel import output

        if explanation:
            output.show(self._session, explanation)
        if memwatch:
            return memwatch.report(record, () if explanation else flags)
        if not explanation and self._session.settings.show_flags:
            output.show_flags(self._session, flags)
        return record


def _extend(streak: _Streak, record: CellRecord, reruns: int) -> _Streak:
    runs = (*streak.runs[-reruns:], record)
    # Reading walks the free lists, so only a rerun that grew pays for it.
    if not streak.runs or record.ram.kept < MIB:
        return _Streak(runs)
    from nbmem.heap import free_lists

    return _Streak(runs, free_lists.in_malloc())


def _left_in_malloc(earlier: _Streak, now: _Streak) -> int:
    if earlier.free_in_malloc is None or now.free_in_malloc is None:
        return 0
    return now.free_in_malloc - earlier.free_in_malloc


def _has_moved(record: CellRecord, workers_before: int) -> bool:
    if max(record.ram.peak, (record.tree_peak or 0) - workers_before) - record.ram.before >= MIB:
        return True
    return any((gpu.peak or 0) - (gpu.before or 0) >= MIB for gpu in record.gpus)
