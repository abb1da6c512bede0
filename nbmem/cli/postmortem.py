"""`nbmem postmortem`."""

import argparse
import json

from nbmem.inquiry import postmortem


def run(args: argparse.Namespace) -> int:
    report = postmortem.latest(args.notebook)
    if args.json:
        print(json.dumps(report and report.to_dict(), indent=2))
    else:
        print(report or "No kernel has died since its notebook last ran and ended normally.")
    return 0
