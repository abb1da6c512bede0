"""`nbmem explain [FILE|-] [--json]`."""

import argparse
import io
import json
import sys
from typing import cast

from nbmem.inquiry.explain_text import explain_outputs, explain_text
from nbmem.inquiry.log_files import read_file
from nbmem.model.errors import BadInput
from nbmem.model.explanation import Explanation


def run(args: argparse.Namespace) -> int:
    if args.file in (None, "-"):
        if sys.stdin.isatty():
            print("Paste the error or the log, then press Ctrl-D.", file=sys.stderr)
        explanation = _explain(cast(io.BufferedIOBase, sys.stdin.buffer), "standard input")
    else:
        try:
            with open(args.file, "rb") as stream:
                explanation = _explain(stream, str(args.file))
        except OSError as error:
            raise BadInput(f"cannot read {args.file}: {error.strerror}") from None
    print(json.dumps(explanation.to_dict(), indent=2) if args.json else explanation)
    return 0


def _explain(stream: io.BufferedIOBase, name: str) -> Explanation:
    content = read_file(stream, name)
    return explain_outputs(content) if isinstance(content, list) else explain_text(content)
