"""What the buttons of the sidebar and the dashboard do."""

from typing import Literal

from nbmem.kernel.holders import freeing, listing
from nbmem.kernel.interface import live_cards
from nbmem.kernel.session import Session
from nbmem.model.errors import BadInput
from nbmem.render import glance
from nbmem.render.blocks import Card, Prose

Action = Literal["top", "why", "free", "delete", "gc", "caches"]


def perform(session: Session, action: Action, name: str = "") -> Card | None:
    """`top` has nothing to say: its result reaches the sidebar through the journal."""
    try:
        match action:
            case "top":
                listing.top(session)
                return None
            case "why":
                return glance.why_card(listing.why(session, name))
            case "free" | "delete":
                return glance.freed_card(freeing.free(session, [name] * (action == "delete")))
            case "gc" | "caches":
                return glance.freed_card(freeing.free(session, [], only=action))
    except BadInput as error:
        return Card([Prose(str(error))], "warning")
    finally:
        live_cards.expire()
    raise BadInput(
        f"nbmem has no action {action!r}; is the sidebar newer than this kernel's nbmem?"
    )
