"""Gathers the facts of a RAM error: from the limits, the frames and the holders."""

from nbmem.diagnosis.oom.host import HostFacts, explain_ram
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
    session: Session, error: BaseException, message: Message, code: FailingCode, program: Program
) -> Explanation:
    ram, address_limit = session.status().ram, read_address_limit(ROOT)
    inventory = Inventory(session, error, RAM)
    facts = HostFacts(
        message=message,
        ram=ram,
        address_room=max(0, address_limit - session.memory().virtual) if address_limit else None,
        statement=code.statement_at(code.user_sites[-1] if code.user_sites else None),
        merge=read_merge(code, ram.available),
        idle=inventory.idle(names_in_use(code, session.shell)),
        largest=[holder for holder, _ in inventory.largest()],
        held_by_error=inventory.held_by_error.ram,
        indirect=inventory.indirect(),
        setup=program.setup(),
    )
    return with_edits(explain_ram(facts), code, program, inventory, ram.limit)
