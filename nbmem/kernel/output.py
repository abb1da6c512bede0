"""Showing values under a cell: text and HTML that last, then buttons that need the kernel."""

from collections.abc import Iterable, Sequence

from IPython.display import display

from nbmem import render
from nbmem.kernel import front_end
from nbmem.kernel.session import Session
from nbmem.model.findings import Finding
from nbmem.render.blocks import Card, Prose
from nbmem.render.views.findings import flag_line


def show(session: Session, value: object, actions: Iterable[str] = ()) -> None:
    """`value` is a card or has a view. Remedies that have an action get a button."""
    bundle = {"text/plain": render.to_text(value)}
    if is_rich := front_end.has_widgets(session.shell):
        bundle["text/html"] = render.to_html(value)
    display(bundle, raw=True)
    actions = [*_actions(getattr(value, "findings", ())), *actions]
    if actions and is_rich and session.settings.show_buttons and session.show_buttons:
        session.show_buttons(list(dict.fromkeys(actions)))


def show_flags(session: Session, flags: Sequence[Finding], buttons: bool = True) -> None:
    show(session, flag_line(flags), flag_actions(flags) if buttons else ())


def flag_actions(flags: Sequence[Finding]) -> list[str]:
    return ["free", *_actions(flags)] if flags else []


def say(session: Session, text: str) -> None:
    show(session, Card([Prose(text)]))


def _actions(findings: Iterable[Finding]) -> list[str]:
    return [remedy.action for finding in findings for remedy in finding.remedies if remedy.action]
