"""Answers the sidebar's polls for one kernel, across its restarts and deaths."""

import os
import secrets
import threading
import time
from collections.abc import Collection

from nbmem.inquiry import postmortem
from nbmem.model.life import Identity
from nbmem.model.postmortem import PostMortem
from nbmem.server import wire
from nbmem.server.digest import DAMAGE, Digest
from nbmem.server.kernels import Journal, Kernel, newest_journal, size_of


class Feed:
    """A cursor is `EDITION:NUMBER`. A new edition begins whenever what was sent no longer holds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subject: object = None
        self._edition = ""
        self._digest: Digest | None = None
        self._death: PostMortem | None = None

    def poll(self, kernel: Kernel, cursor: str) -> wire.Json:
        """This reads the disk, so call it on a thread."""
        with self._lock:
            try:
                return {"id": kernel.id, **self._news(kernel, cursor), "now": time.time()}
            except DAMAGE:
                self._subject = None
                return {"id": kernel.id, "state": "unreadable", "cursor": "", "whole": True}

    def _news(self, kernel: Kernel, cursor: str) -> wire.Json:
        journal = newest_journal(kernel)
        self._follow(kernel, journal)
        edition, _, number = cursor.partition(":")
        is_whole = edition != self._edition or not number.isdecimal() or len(number) > 18
        news: wire.Json = {}
        if self._digest:
            self._digest.catch_up()
            news = wire.changes(self._digest, 0 if is_whole else int(number))
        if is_whole and self._death:
            news["death"] = wire.death(self._death)
        return {
            "state": self._state(kernel, journal),
            "cursor": f"{self._edition}:{self._digest.number if self._digest else 0}",
            "whole": is_whole,
            **news,
        }

    def _follow(self, kernel: Kernel, journal: Journal | None) -> None:
        # The watchdog's account of a death reaches the journal a moment after the death.
        subject = (journal, journal and not journal.is_live and size_of(journal.path))
        if subject != self._subject:
            self._subject, self._edition = subject, secrets.token_hex(4)
            self._digest = Digest(journal.path) if journal and journal.is_live else None
            report = _last_death(kernel, journal)
            self._death = report if report and report.is_news else None

    def _state(self, kernel: Kernel, journal: Journal | None) -> str:
        if digest := self._digest:
            return "off" if digest.number_of("end") == digest.number else "tracking"
        if journal and journal.identity is None:
            return "unreadable"
        return "remote" if kernel.is_remote else "not-loaded"


class Feeds:
    def __init__(self) -> None:
        self._feeds: dict[str, Feed] = {}

    def of(self, kernel_id: str, running: Collection[str]) -> Feed:
        """Also forgets the kernels that no longer run."""
        self._feeds = {key: feed for key, feed in self._feeds.items() if key in running}
        return self._feeds.setdefault(kernel_id, Feed())


def _last_death(kernel: Kernel, journal: Journal | None) -> PostMortem | None:
    if journal and journal.identity and journal.is_live:
        return postmortem.of_predecessor(journal.identity)
    if journal:
        return postmortem.of_journal(journal.path)
    # A kill that took the server too leaves the notebook with a kernel of another id.
    if kernel.file and os.path.exists(kernel.file):
        inode = os.stat(kernel.file).st_ino
        return postmortem.of_predecessor(Identity(0, notebook=kernel.file, notebook_inode=inode))
    return None
