"""What each kind of value looks like, as a card.

The values of `nbmem.model.NAME` are shown by `view` in `nbmem.render.views.NAME`, which is
imported when the first of them is shown.
"""

import importlib

from nbmem.render.blocks import Card


def view(value: object) -> Card:
    name = type(value).__module__.rpartition(".")[2]
    card: Card = importlib.import_module(f"{__name__}.{name}").view(value)
    return card
