"""What a card's buttons do. Each is bound to the objects that the card described, by their ids.

Weak references would be surer, but NumPy refuses to resize, and PyTorch to swap, what has one.
"""

from collections.abc import Collection, Sequence

import nbmem
from nbmem import options, render
from nbmem.kernel.holders import freeing, roots, shell_caches
from nbmem.kernel.holders.state import state_of
from nbmem.kernel.session import Session
from nbmem.model.errors import BadInput
from nbmem.model.findings import Remedy, Target
from nbmem.model.holders import in_words
from nbmem.model.sizes import MIB
from nbmem.render import glance
from nbmem.render.blocks import Card, Prose
from nbmem.render.views import view

ERROR = Target("traceback")

_MOST_BUTTONS = 5
_NOUNS = {
    "traceback": "the error's locals",
    "figure": "figures",
    "caches": "caches",
    "workers": "joblib's workers",
}
_CHANGED = "Nothing was released: what this card described is gone, or has been replaced."


class Offer:
    def __init__(self, session: Session, targets: Sequence[Target], is_scoped: bool) -> None:
        """Unless it is scoped to its targets, it does all that `%nbmem free` does."""
        self.names = [target.name for target in targets if target.kind == "variable"]
        self.is_open = True
        self._session = session
        self._targets = targets
        self._is_scoped = is_scoped
        self._identities = self._identify()
        self._outcome: str | None = None

    @property
    def label(self) -> str:
        if self._targets[0].kind == "saved":
            return "Restore"
        if self.names:
            return f"Delete {in_words(self.names, 2)}"
        nouns = dict.fromkeys(_NOUNS.get(target.kind, target.name) for target in self._targets)
        return f"Free {in_words(nouns, 2)}" if self._is_scoped else "Free memory"

    @property
    def question(self) -> str | None:
        others = "" if self._is_scoped else " Cached outputs and the error's locals go too."
        asked = f"Delete {in_words(self.names, 8)}?{others} It cannot be undone."
        return asked if self.names else None

    def expire(self, rebound: Collection[str] = ()) -> bool:
        """Closes it if its objects are gone. Returns whether it was open until now.

        A new object may get the id of the one it replaces, so a name that was assigned counts too.
        """
        if self.is_open and (self._identify() != self._identities or set(self.names) & {*rebound}):
            self.is_open = False
            return True
        return False

    def press(self) -> str:
        """Returns the outcome as HTML. A second press returns the same, and does nothing."""
        self.expire()
        if self.is_open:
            self.is_open = False
            self._outcome = render.to_html(self._perform())
        return self._outcome or render.to_html(Card([Prose(_CHANGED)], "warning"))

    def _perform(self) -> Card:
        figures = any(target.kind == "figure" for target in self._targets)
        targets = self._targets if self._is_scoped else ()
        try:
            if self._targets[0].kind == "saved":
                return view(nbmem.restore(self._targets[0].name))
            freed = freeing.free(self._session, self.names, figures=figures, targets=targets)
        except BadInput as error:
            return Card([Prose(str(error))], "warning")
        return glance.freed_card(freed)

    def _identify(self) -> list[object]:
        return [self._identity(target) for target in self._targets]

    def _identity(self, target: Target) -> object:
        if target.kind == "figure":
            return roots.figure_ids()
        value = shell_caches.value_at(self._session.shell, target)
        cleared = target.kind == "traceback" and state_of(self._session).errors_cleared
        return id(value), id(type(value)), cleared


def offers_for(session: Session, remedies: Sequence[Remedy]) -> list[Offer]:
    """Returns an offer for each remedy that would give memory back."""
    offers = []
    for remedy in remedies:
        if remedy.targets and _is_worthwhile(session, remedy):
            offers.append(Offer(session, remedy.targets, is_scoped=True))
        elif remedy.action and not remedy.targets:
            names = options.magic_parser().parse_args(options.split(remedy.action)).names
            targets = [Target("variable", name) for name in names] or [ERROR]
            offers.append(Offer(session, targets, is_scoped=False))
    return list({offer.label: offer for offer in offers}.values())[:_MOST_BUTTONS]


def _is_worthwhile(session: Session, remedy: Remedy) -> bool:
    first = remedy.targets[0]
    if (remedy.returns or 0) >= MIB or first.kind in ("figure", "caches", "saved"):
        return True
    # A variable that was displayed frees nothing alone, but its output goes with it.
    value = shell_caches.value_at(session.shell, first)
    return first.kind == "variable" and shell_caches.is_displayed(session.shell, value)
