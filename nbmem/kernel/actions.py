"""What the buttons of the sidebar and the dashboard ask of the kernel."""

import threading
from typing import Literal

from IPython.display import JSON

from nbmem import render
from nbmem.kernel import extension
from nbmem.kernel.session import Session, current
from nbmem.model.errors import BadInput
from nbmem.render import glance
from nbmem.render.blocks import Card, Prose

Action = Literal["load", "enable", "top", "why", "free", "delete", "gc", "caches"]


def answer(action: Action, name: str = "") -> JSON:
    """The sidebar's way in: a user expression of a silent request, which waits its turn."""
    session = current()
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("nbmem acts only on the main shell, never beside a running cell")
    if action in ("load", "enable"):
        session.shell.extension_manager.load_extension("nbmem")  # type: ignore[union-attr]
        if action == "enable":  # which also undoes `%nbmem off`
            extension.start_tracking(session)
        return JSON({"html": None})
    card = perform(session, action, name)
    return JSON({"html": card and render.to_html(card)})


def perform(session: Session, action: Action, name: str = "") -> Card | None:
    """`top` has nothing to say: its result reaches the sidebar through the journal."""
    from nbmem.kernel.holders import freeing, listing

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
    raise BadInput(
        f"nbmem has no action {action!r}; is the sidebar newer than this kernel's nbmem?"
    )
