"""The card never offers to delete a variable that the failing cell may read."""

import pytest

FAIL = "raise MemoryError"
CELLS = {
    "a later statement": f"{FAIL}\ntotal = table.sum()",
    "a line that starts with %": f"{FAIL}\nrest = (7\n    % table)",
    "a line that starts with !=": f"{FAIL}\nmask = (7\n    != table)",
    "its own assignment": f"{FAIL}\ntable = np.sort(\n    table)",
    "an assignment that may not run": f"{FAIL}\nif False: table = 0\ntable.sum()",
    "%time": f"{FAIL}\n%time total = table.sum()",
    "%%time": f"%%time\n{FAIL}\ntable.sum()",
    "a shell command": f"{FAIL}\n!echo {{table.shape}}",
    "a function that it defines": f"{FAIL}\ndef later(): return table.sum()\nlater()",
    "a function of another cell": f"{FAIL}\nouter()",
    "an inherited property": f"{FAIL}\nChild().size",
    "a partial in a dictionary": f"{FAIL}\nsteps['one']()",
    "eval": f"{FAIL}\neval('tab' + 'le')",
    "source that is too long to read": f"{FAIL}\n# {'x' * 60_000}\ntable.sum()",
}


@pytest.fixture
def nb(nb):
    nb.run("""
        import functools
        table, spare = np.ones(20_000_000), np.ones(20_000_000)
        def inner(scale): return table.sum() * scale
        def outer(): return inner(1)
        def unrelated(): return spare
        class Base:
            @property
            def size(self): return len(table)
        class Child(Base): pass
        steps = {'one': functools.partial(inner, 2)}
    """)
    return nb


def offered(explanation):
    actions = (
        r["action"] or "" for finding in explanation["findings"] for r in finding["remedies"]
    )
    return {name for action in actions for name in action.split()[1:]}


@pytest.mark.parametrize("use", CELLS)
def test_a_variable_is_in_use_through(nb, use):
    is_readable = use not in ("eval", "source that is too long to read")

    assert offered(nb.fail(CELLS[use])) == ({"spare"} if is_readable else set())


def test_a_value_that_the_cell_was_about_to_replace_is_offered(nb):
    source = f"print('making the table')\n{FAIL}\ntable = np.zeros(3)\ntable.sum()"

    assert offered(nb.fail(source)) == {"table", "spare"}
