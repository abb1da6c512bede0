"""Shows values under a cell: text and HTML that last, with buttons while the kernel lives."""

from collections.abc import Sequence

from IPython.display import display

from nbmem import render
from nbmem.kernel import front_end
from nbmem.kernel.session import Session
from nbmem.model.findings import Finding, Remedy
from nbmem.render.blocks import Card, Prose
from nbmem.render.views import view
from nbmem.render.views.findings import flag_line


def show(
    session: Session,
    value: object,
    findings: Sequence[Finding] = (),
    remedies: Sequence[Remedy] = (),
    buttons: bool = True,
) -> None:
    """`value` is a card or has a view. Its remedies, and the others given, may get buttons."""
    card = value if isinstance(value, Card) else view(value)
    bundle = {"text/plain": render.to_text(card)}
    if is_rich := front_end.has_widgets(session.shell):
        bundle["text/html"] = render.to_html(card)
    if is_rich and buttons and session.settings.show_buttons and session.show_with_buttons:
        findings = [*findings, *getattr(value, "findings", ())]
        session.show_with_buttons(
            bundle, card, [*remedies, *(r for f in findings for r in f.remedies)]
        )
    else:
        display(bundle, raw=True)


def show_flags(session: Session, flags: Sequence[Finding], buttons: bool = True) -> None:
    show(session, flag_line(flags), flags, buttons=buttons)


def say(session: Session, text: str) -> None:
    show(session, Card([Prose(text)]))
