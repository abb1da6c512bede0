"""`nbmem postmortem`."""

import argparse
import json
import sys

from nbmem.inquiry import postmortem
from nbmem.journal.reader import needs_newer_nbmem


def run(args: argparse.Namespace) -> int:
    report = postmortem.latest(args.notebook)
    for path, header in postmortem.unreadable_journals():
        if header.is_later and not report:
            raise needs_newer_nbmem(path, header.format)
        print(f"nbmem: skipped {path}, whose header is damaged or too new", file=sys.stderr)
    if args.json:
        print(json.dumps(report and report.to_dict(), indent=2))
    else:
        print(report or "No kernel has died since its notebook last ran and ended normally.")
    return 0
