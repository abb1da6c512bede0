"""Small text files of `/proc` and `/sys`. One that is missing or closed to us reads as unknown."""

import os
import re
import sys
from pathlib import Path

# Under Wine, Linux's own `/proc` and `/sys` show through.
ROOT = Path("/" if sys.platform == "linux" else os.devnull)

_FIGURE = re.compile(r"^([\w()]+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def read_text(path: Path | str) -> str | None:
    # A third of the cost of `open`, which counts at the watchdog's rate.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = []
            while chunk := os.read(descriptor, 16384):
                chunks.append(chunk)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return b"".join(chunks).decode(errors="replace")


def read_number(path: Path | str) -> int | None:
    text = (read_text(path) or "").strip()
    return int(text) if text.isdecimal() else None


def read_figures(path: Path | str, *names: str) -> dict[str, int]:
    """The lines `name: 12 kB` or `name 12` of a file, kB as bytes; all, unless some are named."""
    text = read_text(path) or ""
    if names:
        text = "\n" + text
        starts = (text.find(f"\n{name}{end}") + 1 for name in names for end in ": ")
        matches = [_FIGURE.match(text, start) for start in starts if start]
    else:
        matches = list(_FIGURE.finditer(text))
    return {m[1]: int(m[2]) * (1024 if m[3] else 1) for m in matches if m}
