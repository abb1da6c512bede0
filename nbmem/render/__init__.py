"""Values to text and HTML, for every surface."""

from nbmem.render import text
from nbmem.render.blocks import Card
from nbmem.render.views import view


def to_text(value: object) -> str:
    """`value` is a `Card`, or anything that has a view."""
    return text.draw(value if isinstance(value, Card) else view(value))


def to_html(value: object) -> str:
    from nbmem.render import html  # Jinja costs 30 ms, which the CLI's text never needs

    return html.draw(value if isinstance(value, Card) else view(value))
