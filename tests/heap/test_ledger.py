"""The ledger of random heaps, against reachability worked out by brute force."""

import time

import pytest

from nbmem.heap.graph import Graph
from nbmem.heap.ledger import HolderLedger
from nbmem.heap.modules import WalkBoundary
from nbmem.heap.parts import Root
from nbmem.heap.walk import Walk

hypothesis = pytest.importorskip("hypothesis")
strategies = hypothesis.strategies

UNIT = 1 << 17
OBJECTS = 10
numbers = strategies.integers(0, OBJECTS - 1)


class Box:
    pass


def build(edges, starts):
    """Lists, dictionaries and instances of one `UNIT` each, which only the roots refer to."""
    heap = [([], {}, Box())[number % 3] for number in range(OBJECTS)]
    payloads = [(number, bytearray(UNIT)) for number in range(OBJECTS)]
    links = [(source, heap[target]) for source, target in edges]
    for position, (source, member) in enumerate([*payloads, *links]):
        if isinstance(heap[source], list):
            heap[source].append(member)
        else:
            (heap[source] if isinstance(heap[source], dict) else vars(heap[source]))[
                f"m{position}"
            ] = member
    return [Root(f"root{name}", "variable", heap[start]) for name, start in enumerate(starts)]


def reach(edges, starts):
    found = set(starts)
    while new := {target for source, target in edges if source in found} - found:
        found |= new
    return found


@hypothesis.settings(derandomize=True, deadline=None, max_examples=100, database=None)
@hypothesis.given(
    strategies.lists(strategies.tuples(numbers, numbers), max_size=14),
    strategies.lists(numbers, min_size=1, max_size=5),
)
def test_each_byte_counts_once_and_frees_is_what_only_it_reaches(edges, starts):
    walk = Walk(WalkBoundary([Box]), time.perf_counter)
    walk.add(build(edges, starts), deadline=time.perf_counter() + 60)

    accounts = {account.name: account for account in HolderLedger(walk, Graph(walk)).accounts}

    assert sum(a.owned.ram for a in accounts.values()) // UNIT == len(reach(edges, starts))
    for name, start in enumerate(starts):
        own, others = reach(edges, [start]), reach(edges, starts[:name] + starts[name + 1 :])
        assert accounts[f"root{name}"].reach.ram // UNIT == len(own)
        assert accounts[f"root{name}"].alone.ram // UNIT == len(own - others)
