"""A case builds facts around one value, which decides whether a finding is made."""

from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    code: str
    findings_for: Callable
    fires_on: object
    near_miss: object


CASES = []


def finds(code, *, on, not_on):
    def register(findings_for):
        CASES.append(Case(code, findings_for, on, not_on))
        return findings_for

    return register
