"""`free --unused`: large variables whose last use was to make other results. It deletes nothing."""

import gc
import re
import types

from nbmem.diagnosis.releases import unread_variable
from nbmem.kernel.holders import shell_caches, walks
from nbmem.kernel.holders.last_uses import EVERY_NAME, last_uses
from nbmem.kernel.session import Session
from nbmem.model.freed import Freed
from nbmem.model.sizes import MIB

LARGE = 10 * MIB


def find_unused(session: Session) -> Freed:
    names, uses = (
        shell_caches.namespace(session.shell),
        last_uses(shell_caches.inputs(session.shell)),
    )
    ledger, maker = walks.take_ledger(session, walks.COMMAND_SECONDS), walks.HolderMaker(session)
    dynamic, in_functions = uses.get(EVERY_NAME), _named_by_functions(names)
    hidden = [account for account in ledger.accounts if account.kind == "output"]
    findings, holders = [], []
    for account in ledger.accounts:
        use = uses.get(account.name) if account.kind == "variable" else None
        made = [name for name in use.made if name in names] if use else []
        size = ledger.held_only_by([account, *hidden]).size - ledger.held_only_by(hidden).size
        is_read = (
            use is None or account.name in in_functions or (dynamic and dynamic.cell >= use.cell)
        )
        if use and made and size >= LARGE and not is_read:
            holders.append(maker.of_account(account))
            findings.append(unread_variable(holders[-1], size, use.cell, made))
    return Freed(0, 0, (), dry_run=True, findings=tuple(findings), unused=tuple(holders))


def _named_by_functions(namespace: dict[str, object]) -> set[str]:
    """A function may be called again, by a later cell or as a callback."""
    functions = (item for item in gc.get_referrers(namespace) if type(item) is types.FunctionType)
    codes = [function.__code__ for function in functions]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    texts = (constant for code in codes for constant in code.co_consts if type(constant) is str)
    return {
        *(name for code in codes for name in code.co_names),
        *re.findall(r"\w+", " ".join(texts)),
    }
