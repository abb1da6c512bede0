"""Dispatch, and the one place where errors become exit codes."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from nbmem import __version__, options
from nbmem.model.errors import BadInput


def main(arguments: Sequence[str] | None = None) -> int:
    """0: done. 1: a budget was exceeded or a cell failed. 2: bad usage or unreadable input."""
    parser = options.cli_parser()
    parser.add_argument("--version", action="version", version=f"nbmem {__version__}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # bars and arrows, on a terminal without UTF-8
    try:
        args = parser.parse_args(
            options.join_units(sys.argv[1:] if arguments is None else arguments)
        )
        status: int = importlib.import_module(f"nbmem.cli.{args.command}").run(args)
        sys.stdout.flush()
    except BadInput as error:
        print(f"nbmem: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status
