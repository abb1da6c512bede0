"""`nbmem doctor [--json] [--probe]`."""

import argparse
import json
import sys

from nbmem.inquiry.doctor import Doctor
from nbmem.inquiry.probing import ANNOUNCEMENT


def run(args: argparse.Namespace) -> int:
    if args.probe:
        print(ANNOUNCEMENT, file=sys.stderr, flush=True)
    checkup = Doctor().examine(probe=args.probe)
    print(json.dumps(checkup.to_dict(), indent=2) if args.json else checkup)
    return 0
