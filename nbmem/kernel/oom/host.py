"""Explains a RAM error, or a worker's death, from the limits, the frames and the holders."""

from dataclasses import replace

from nbmem.diagnosis.from_log.explanation import explain_message
from nbmem.diagnosis.oom import host as rules
from nbmem.kernel.oom.failing_code import FailingCode
from nbmem.kernel.oom.inventory import Inventory
from nbmem.kernel.oom.merges import read_merge
from nbmem.kernel.oom.names_in_use import names_in_use
from nbmem.kernel.session import Session
from nbmem.model.cells import CellRecord
from nbmem.model.explanation import Division, Explanation
from nbmem.model.message import Message
from nbmem.model.sizes import format_size
from nbmem.model.tally import RAM
from nbmem.system import host
from nbmem.system.files import ROOT


def explain_ram(
    session: Session, error: BaseException, message: Message, code: FailingCode
) -> Explanation:
    """Its title is the event without the place."""
    if message.topic != "allocation":
        return replace(explain_message(message), title="RAM ran out")
    ram, address_limit = session.status().ram, host.read_address_limit(ROOT)
    inventory = Inventory(session, error, RAM)
    facts = rules.HostFacts(
        message,
        ram,
        max(0, address_limit - session.memory().virtual) if address_limit else None,
        code.statement_at(code.user_sites[-1] if code.user_sites else None),
        read_merge(code, ram.available),
        inventory.idle(names_in_use(code, session.shell)),
        [holder for holder, _ in inventory.largest(0)],
        inventory.held_by_error.ram,
        message.origin == "nbmem",
    )
    findings = rules.host_findings(facts)
    # Beside a request many times its size, how RAM divides up is beside the point.
    is_close = (facts.requested or 0) <= ram.limit
    return Explanation(
        "host_oom",
        message.origin,
        "RAM ran out",
        message.facts | {"ram_total": ram.limit, "process_used": ram.used},
        findings=findings,
        figures=rules.host_figures(facts),
        divisions=(Division(f"RAM: {format_size(ram.limit)}", ram.slices()),) if is_close else (),
    )


def explain_shared_memory(message: Message) -> Explanation:
    finding = rules.full_shared_memory(message, host.read_shared_memory(ROOT))
    findings = tuple(filter(None, [finding]))
    return Explanation(
        message.kind, message.origin, "Shared memory ran out", message.facts, (), findings
    )


def explain_kill(
    session: Session, message: Message, record: CellRecord | None, kills: bool | None
) -> Explanation:
    if message.topic not in ("worker-killed", "sigkill"):
        return replace(explain_message(message), title="A process was killed")
    peak = record.tree_peak if record else None
    finding = rules.killed_worker(message, session.status().ram, peak, kills)
    return Explanation(
        "oom_kill", message.origin, "A worker was killed", message.facts, (), (finding,)
    )
