"""Error and log text to facts, one file for each family of wordings."""

from nbmem.messages import pytorch
from nbmem.messages.cleaning import clean
from nbmem.messages.signs import best_informed
from nbmem.messages.wording import Text
from nbmem.model.message import Message


def read(raw: str) -> Message:
    text = Text(clean(raw))
    events = [event for sign in pytorch.SIGNS if (event := sign.read(text))]
    return best_informed(events).message if events else Message()
