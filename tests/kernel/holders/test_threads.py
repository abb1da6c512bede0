"""The walk beside a thread that keeps changing what it looks at."""

import pytest

MIB = 1 << 20

CHURN = """
import collections, itertools, sys, threading
import nbmem

class Bag(dict):
    pass

def change(box, turn):
    if isinstance(box, dict):
        box[turn] = None
        box.pop(turn - 1, None)
        if turn % 2:
            del box[turn]
    elif isinstance(box, set):
        box ^= {"guest"}
    else:
        box.append(box.pop())

def keep_changing(boxes):
    def churn():
        for turn in itertools.count(-10**9):
            for box in boxes:
                change(box, turn)
    # Threads take turns as often as they can, so that a gap of one instruction is met.
    sys.setswitchinterval(1e-6)
    threading.Thread(target=churn, daemon=True).start()
"""


@pytest.fixture
def busy_nb(new_nb):
    new_nb.run(CHURN)
    return new_nb


@pytest.mark.parametrize(
    "container",
    ["collections.deque([item, 1])", "{item, 1}", "dict(a=item, b=1)", "Bag(a=item, b=1)"],
)
@pytest.mark.sampled(every=4)
def test_small_containers_are_measured_and_traced(busy_nb, container):
    busy_nb.run(f"""
        blob = b"x" * (20 << 20)
        boxes = [{container} for item in [blob] + [None] * 200]
        keep_changing(boxes)
    """)

    for _ in range(3):
        top = busy_nb.top()
        assert top["blob"]["ram"] + top.get("boxes", {"ram": 0})["ram"] >= 20 * MIB
        assert any(name.startswith("boxes[0]") for name in busy_nb.why("blob"))


@pytest.mark.parametrize(
    "container", ["collections.deque(rows)", "set(rows)", "dict(enumerate(rows))"]
)
def test_a_wide_container_keeps_its_size(busy_nb, container):
    busy_nb.run(f"""
        rows = (i.to_bytes(1000, "big") for i in range(100_000))
        replay = {container}
        keep_changing([replay])
    """)

    assert 95 * MIB < busy_nb.top()["replay"]["ram"] < 125 * MIB


def test_a_path_is_followed_and_spelled_through_a_wide_dictionary(busy_nb):
    busy_nb.run("""
        table = dict.fromkeys(range(200_000)) | {"last": b"x" * (20 << 20)}
        keep_changing([table])
    """)

    assert "table['last']" in busy_nb.why("table['last']")


def test_a_dictionary_that_keeps_growing_is_survived(nb):
    nb.run("""
        import threading
        table, stop = {i: [i] for i in range(100_000)}, threading.Event()
        def churn():
            while not stop.is_set():
                table[object()] = 1
                stop.wait(0.0001)
        threading.Thread(target=churn).start()
    """)

    top = nb.top()
    nb.run("stop.set()")

    assert top["table"]["ram"] > 4 * MIB
