"""What to say when the guard warns, or stops a cell."""

from collections.abc import Sequence

from nbmem.model.cells import CellRecord
from nbmem.model.explanation import Explanation
from nbmem.model.findings import Finding, Remedy
from nbmem.model.guard import Alarm
from nbmem.model.holders import Growth
from nbmem.model.readings import LIMIT_NAMES
from nbmem.model.sizes import MIB, format_size


def stop_message(alarm: Alarm) -> str:
    """For the exception."""
    return f"nbmem stopped this cell. {' '.join(_figures(alarm))}"


def alarm_finding(alarm: Alarm) -> Finding:
    """For an alarm that did not end the cell."""
    left = f"{format_size(alarm.room.available)} of {format_size(alarm.room.limit)}"
    if alarm.strike:
        did = f"refused {format_size(alarm.requested)}" if alarm.requested else "raised an error"
        title = f"the guard {did} in this cell, which went on"
        return Finding(_code(alarm), title, _figures(alarm))
    if alarm.reason == "neighbour":
        title = f"only {left} RAM is left, and it is not this cell that grows"
        remedy = Remedy("See who has the RAM.", "%nbmem doctor")
        return Finding("neighbour-took-ram", title, _figures(alarm), (remedy,))
    outlook = (
        "it will now swap, and slow down" if alarm.reason == "swapping" else "it may be killed"
    )
    title = f"only {left} RAM is left and this cell is growing: {outlook}"
    return Finding("ram-nearly-gone", title, _figures(alarm))


def explain_stop(
    alarm: Alarm,
    record: CellRecord,
    line: int | None,
    culprits: Sequence[Growth],
    general: Explanation | None,
) -> Explanation:
    """`general` is what the error would have been told without the guard: its causes are kept."""
    cell = "this cell" if record.execution_count is None else f"cell {record.execution_count}"
    place = f"{cell} at line {line}" if line else cell
    why = "for passing its limit" if alarm.reason == "bound" else "before RAM ran out"
    facts = {
        "requested": alarm.requested,
        "allowed": alarm.bound or alarm.room.limit,
        "process_used": record.ram.after,
    }
    own = _stop_finding(alarm, [growth for growth in culprits[:3] if growth.ram >= 8 * MIB])
    causes = general.findings if general else ()
    if alarm.reason == "bound":  # freeing what was there before the cell does not help
        causes = tuple(f for f in causes if not any(remedy.action for remedy in f.remedies))
    return Explanation(
        "host_oom",
        "nbmem",
        f"nbmem stopped {place} {why}",
        {name: size for name, size in facts.items() if size is not None},
        findings=(own, *causes),
        figures=_figures(alarm),
        execution_count=record.execution_count,
        line=line,
    )


def _code(alarm: Alarm) -> str:
    return "limit-exceeded" if alarm.reason == "bound" else "guard-stopped"


def _figures(alarm: Alarm) -> tuple[str, ...]:
    asked = f"It asked for {format_size(alarm.requested)} at once" if alarm.requested else ""
    added = f"It had added {format_size(max(0, alarm.added))}"
    if alarm.reason == "bound":
        limit = f"--limit is {format_size(alarm.bound)}"
        return (
            f"{asked or added}; {limit}.",
            "That bounds what the cell adds, not the kernel's whole size.",
        )
    room = alarm.room
    left = f"{format_size(room.available)} of {format_size(room.limit)} was left"
    return (f"{asked or added}; {left} ({LIMIT_NAMES[room.source]}).",)


def _stop_finding(alarm: Alarm, culprits: Sequence[Growth]) -> Finding:
    evidence, remedies = [], []
    for growth in culprits:
        holder = growth.holder
        items = f" to {holder.items:,} items" if holder.items else ""
        fate = ", and was released" if holder.kind == "traceback" else ""
        subject = holder.label[0].upper() + holder.label[1:]
        evidence.append(f"{subject} grew by {format_size(growth.ram)}{items}{fate}.")
        if holder.kind == "variable" and holder.name.isidentifier():
            text = f"Delete `{holder.name}` if you do not need the partial result."
            remedies.append(
                Remedy(text, returns=holder.frees or None, action=f"free {holder.name}")
            )
    if alarm.stopped_workers:
        evidence.append(
            f"Workers of this cell went on growing; {alarm.stopped_workers} were ended."
        )
    if alarm.reason == "bound":
        remedies.append(Remedy("Raise `--limit`, or work in smaller pieces."))
    elif (alarm.requested or 0) <= alarm.room.available:
        text, cost = "If it was nearly done, let it use the last RAM.", "the kernel may die"
        remedies.append(Remedy(text, "%nbmem guard warn", cost=cost))
    title = "The kernel and your variables are safe"
    return Finding(_code(alarm), title, tuple(evidence), tuple(remedies), "info")
