"""Which cell is running, on standard error: a bar in a terminal, a line for each in a log."""

import shutil
import sys

from nbmem.render.layout import printable

_WIDTH = 20
_CLEAR_LINE = "\r\x1b[K"


def show(done: int, total: int, headline: str) -> None:
    filled = done * _WIDTH // total
    text = f"[{'#' * filled:-<{_WIDTH}}] {done + 1}/{total}  {printable(headline)}"
    text = text[: shutil.get_terminal_size().columns - 1]
    print(_CLEAR_LINE + text if sys.stderr.isatty() else text + "\n", end="", file=sys.stderr)
    sys.stderr.flush()


def clear() -> None:
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
