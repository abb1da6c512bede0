"""Gathers the facts of a RAM error: from the limits, the frames and the holders."""

import importlib.util
from dataclasses import replace

from nbmem.diagnosis.oom.host import HostFacts, explain_ram
from nbmem.diagnosis.releases import with_keeping
from nbmem.faults import FaultBoundary
from nbmem.kernel.oom.clusters import too_large_to_fetch
from nbmem.kernel.oom.edits import with_edits
from nbmem.kernel.oom.failing_code import FailingCode
from nbmem.kernel.oom.inventory import Inventory
from nbmem.kernel.oom.merges import read_merge
from nbmem.kernel.oom.names_in_use import names_in_use
from nbmem.kernel.oom.program import Program
from nbmem.kernel.session import Session
from nbmem.model.explanation import Explanation
from nbmem.model.message import Message
from nbmem.model.tally import RAM
from nbmem.system.files import ROOT
from nbmem.system.host import read_address_limit


def explain(
    session: Session,
    error: BaseException,
    message: Message,
    code: FailingCode,
    program: Program,
    bound: int | None,
) -> Explanation:
    ram, address_limit = session.status().ram, read_address_limit(ROOT)
    inventory = Inventory(session, error, RAM)
    statement = code.statement_at(code.innermost_user_site)
    room = ram.available + inventory.held_by_error.ram
    facts = HostFacts(
        message=message,
        ram=ram,
        address_room=max(0, address_limit - session.memory().virtual) if address_limit else None,
        statement=statement,
        fetching=too_large_to_fetch(code, statement, room),
        merge=read_merge(code, ram.available),
        idle=inventory.idle(names_in_use(code, session.shell)),
        largest=[holder for holder, _ in inventory.largest()],
        held_by_error=inventory.held_by_error.ram,
        indirect=inventory.indirect(),
        setup=(*program.setup(), *program.filling()),
        bound=bound,
        packages=frozenset(filter(importlib.util.find_spec, ["pyarrow"])),
    )
    explanation = explain_ram(facts)
    # Beyond one request, a cell that the guard stopped may want any amount: all that is idle, then.
    idle = sum(part.size for part in facts.idle if part.sort in ("variables", "models"))
    # A mapped file takes addresses too, so parking does not help under a limit on those.
    if (needed := max(facts.shortfall or 0, idle * 4 // 5)) and not facts.is_address_bound:
        with FaultBoundary("looking for what could be parked"):
            keeping = inventory.keeping(needed, room, program.about_to_be_replaced())
            explanation = replace(explanation, findings=with_keeping(explanation.findings, keeping))
    return with_edits(explanation, code, program, inventory, ram.limit)
