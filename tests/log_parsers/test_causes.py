"""The arithmetic behind the six causes, on a card of 16 GiB."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem.diagnosis.gpu_causes.findings import cause_findings
from nbmem.diagnosis.gpu_causes.ranking import GpuFailure, divide, rank_causes
from nbmem.model.sizes import GIB

CONTEXT = 0.3


def card(*, requested, live, cached=0.0, outside=0.0, others=0.0, allowed=None):
    own = live + cached + CONTEXT + outside
    sizes = (requested, 16, 16 - own - others, live, live + cached, allowed, own)
    return GpuFailure(*(size and int(size * GIB) for size in sizes))


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (card(requested=1, live=15, cached=0.2), "live_tensors"),
        # The cache would cover the request, but a setting only puts the error off by a step.
        (card(requested=0.1, live=15, cached=0.65), "live_tensors"),
        (card(requested=12, live=5), "live_tensors"),
        (card(requested=2, live=12, others=2.5), "live_tensors"),
        (card(requested=3, live=7, cached=8), "fragmentation"),
        (card(requested=6, live=12, cached=3), "live_tensors"),
        (card(requested=2, live=8, others=7), "other_processes"),
        (card(requested=15, live=0, others=1.5), "other_processes"),
        (card(requested=1, live=2, cached=2, others=11.5), "other_processes"),
        (card(requested=1, live=2, outside=13), "non_framework"),
        (card(requested=1, live=3.5, allowed=4), "process_limit"),
        (card(requested=6, live=0, allowed=4), "process_limit"),
        (card(requested=1, live=15, allowed=16), "live_tensors"),
        (card(requested=1, live=2, others=13.5, allowed=8), "other_processes"),
        (card(requested=17, live=10, others=5), "request_too_large"),
        (card(requested=15.9, live=0), "request_too_large"),
    ],
)
def test_the_primary_cause(failure, cause):
    assert rank_causes(failure)[0] == cause


def test_nothing_is_blamed_when_the_card_had_room():
    assert rank_causes(card(requested=0.1, live=1)) == ()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 3.9), min_size=4, max_size=4), st.floats(0.001, 40))
def test_the_division_adds_up_and_every_cause_has_words(shares, requested):
    live, cached, outside, others = shares
    failure = card(requested=requested, live=live, cached=cached, outside=outside, others=others)
    causes = rank_causes(failure)

    assert sum(part.size for part in divide(failure).slices) == 16 * GIB
    assert [f.code for f in cause_findings(failure, causes)] == [
        c.replace("_", "-") for c in causes
    ]
