"""A sign is one way in which a program says that memory ran out. Families are tables of signs."""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from nbmem.messages.wording import Found, Text, Wording
from nbmem.model.explanation import Kind
from nbmem.model.message import Array, Message, Topic

FACTS: Final = frozenset(
    {"requested", "capacity", "free", "allocated", "reserved", "allowed", "process_used"}
    | {"device", "pid", "victims", "total_vm", "anon_rss"}
    | {"ram_used", "ram_total", "swap_used", "swap_total", "largest_free_block"}
)

_REACH = 3000  # characters within which a message's details and its traceback are looked for
_LAST_FEW = 40

# What comes before a match on its line, if the words are only mentioned there: source code, the
# message of an error that is never about memory, or advice.
_MENTION = re.compile(
    r"^(?:-*> ?|❱ )?(?:\d+ )?(?:except|raise|assert|if|elif|import|class|def|return)\b"
    r"|\b(?:Key|Name|Attribute|Type|Index|Syntax|FileNotFound|ModuleNotFound|Permission)Error: "
    r"|\b(?:print|raises|assert\w*|warn|info|search|match|startswith)\(|\b(?:grep|echo) "
    r"|(?i:\b(?:avoid|avoids|prevent|prevents|if you|in case of|tip:|hint:)[^.:\n]{0,60}$)"
    r"|\w ?(?:==?|\bin) ?[rf]?[\"'(\[]+$"
)


class Weight(enum.IntEnum):
    """Which sign speaks for a text that has several."""

    ASIDE = 0  # no failure: a warning, or a reading
    HINT = 1  # a death that may have other reasons
    GENERAL = 2  # words that libraries quote inside their own messages
    SPECIFIC = 3


@dataclass(frozen=True, slots=True)
class Scene:
    """One match of a sign, with the text around it."""

    found: Found
    before: Text
    after: Text
    """From the match up to the sign's next one."""

    def mentions(self, *words: str) -> bool:
        around = (self.before.words + self.after.words).lower()
        return any(word in around for word in words)


@dataclass(frozen=True, slots=True)
class Event:
    message: Message
    weight: Weight
    position: int


Refine = Callable[[Message, Scene], Message | None]


class Sign:
    """`wording` marks the event. Each of `details` may add figures from the text that follows.

    `refine` does what templates cannot, and returns None to reject the match.
    """

    def __init__(
        self,
        kind: Kind,
        origin: str | None,
        wording: str,
        *details: str,
        topic: Topic = "allocation",
        weight: Weight = Weight.SPECIFIC,
        backend: str | None = None,
        refine: Refine | None = None,
    ) -> None:
        self.wording = Wording(wording)
        self._details = [Wording(detail) for detail in details]
        self._kind, self._origin, self._topic, self._backend = kind, origin, topic, backend
        self._weight = Weight.ASIDE if kind in ("none", "snapshot") else weight
        self._refine = refine

    def read(self, text: Text) -> Event | None:
        """The last time that it happened, unless that message was cut short."""
        matches = [found for found in self.wording.find(text) if not _is_mention(text, found)]
        matches = matches[-_LAST_FEW:]
        ends = [found.start for found in matches[1:]] + [len(text.words)]
        events = []
        for found, end in zip(matches, ends, strict=False):
            before = text.between(found.start - _REACH, found.start)
            after = text.between(found.start, min(end, found.end + _REACH))
            if message := self._message(Scene(found, before, after)):
                events.append(Event(message, self._weight, found.start))
        return best_informed(events) if events else None

    def _message(self, scene: Scene) -> Message | None:
        figures: dict[str, int] = {}
        words: dict[str, str] = {}
        for found in [scene.found, *(detail.first(scene.after) for detail in self._details)]:
            if found:
                figures, words = found.figures | figures, found.words | words
        message = Message(
            self._kind,
            self._origin,
            {name: size for name, size in figures.items() if name in FACTS},
            self._topic,
            {name: size for name, size in figures.items() if name not in FACTS},
            self._backend,
            read_array(words),
        )
        return self._refine(message, scene) if self._refine else message


def best_informed(events: Sequence[Event]) -> Event:
    """The last of those with figures: wrappers repeat an error, and often cut it short."""

    def information(event: Event) -> int:
        facts = event.message.facts
        return 4 if "victims" in facts and "pid" in facts else min(len(facts), 3)

    return max(events, key=lambda event: (information(event), event.position))


def read_array(words: dict[str, str]) -> Array | None:
    if "shape" not in words or "dtype" not in words:
        return None
    lengths = re.findall(r"\d{1,19}", words["shape"].replace("\n", ""))
    return Array(tuple(map(int, lengths)), words["dtype"].rstrip("."))


def _is_mention(text: Text, found: Found) -> bool:
    lead = text.words[max(0, found.start - 200) : found.start].rpartition("\n")[2]
    # A wording that begins with "Error:" starts inside the exception's name.
    head = re.match(r"(?:Error: )?", text.words[found.start : found.start + 7])
    return bool(_MENTION.search(lead + (head[0] if head else "")))
