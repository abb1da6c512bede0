"""`shrink` and `free --unused`."""

import pytest

from nbmem.kernel.holders.last_uses import last_uses
from tests.workflows.witness import returned_by

COLUMNS = """
    import numpy as np, pandas as pd, polars as pl
    n = 2_000_000
    def columns(): return dict(
        small=np.arange(n) % 100, large=np.arange(n) << 32, halves=np.arange(n) / 2,
        exact=np.arange(n) / 3,
        city=np.array(["Amsterdam", "Buenos Aires"], object)[np.arange(n) % 2])
"""


@pytest.mark.parametrize("library", ["pd", "pl"])
@pytest.mark.parametrize("way", ["--apply", "the code"])
@pytest.mark.sampled(every=3)
def test_it_saves_what_it_says_and_no_value_changes(notebook, library, way):
    notebook.run(COLUMNS)
    notebook.run(f"df = {library}.DataFrame(columns())")
    plan = notebook.evaluate("nbmem.shrink('df').to_dict()")

    returned = returned_by(
        notebook, plan["code"] if way == "the code" else "%nbmem shrink df --apply"
    )

    types = {column["column"]: column["new_dtype"].lower()[:7] for column in plan["columns"]}
    assert types == {"small": "int32", "halves": "float32", "city": "categor"}
    assert returned == pytest.approx(plan["saves"], rel=0.3)
    notebook.run("for name, values in columns().items(): assert list(df[name]) == list(values)")


def test_what_is_no_frame_is_refused(notebook):
    notebook.run("rows = [1]")

    assert "rows is a list" in notebook.run("%nbmem shrink rows", check=False).printed


def test_unused_lists_what_was_made_into_something_else_and_deletes_only_when_confirmed(notebook):
    notebook.run("import numpy as np; raw, shown, queried, kept = (np.ones(5**10) for _ in 'abcd')")
    notebook.run("clean = raw + shown + queried + kept\ndef again(): return kept")
    notebook.run("shown.sum(), 'select * from queried'")

    cell = notebook.run("%nbmem free --unused")

    assert list(cell.buttons) == ["Delete raw", "Keep", "Yes, delete"]
    assert "was last read in cell 3, to make `clean`" in cell.text
    assert notebook.evaluate("'raw' in globals()")
    notebook.press(cell, "Delete raw")
    assert notebook.evaluate("'raw' not in globals()")


@pytest.mark.parametrize(
    ("later", "cell"),
    [
        ("print(1)", 1),
        ("df.query('a > @raw.size')", 2),
        ("%time f(raw)", 2),
        ("%%sql\nselect * from raw", 2),
        ("show()", 2),
        ("raw[0] = 1", 2),
        ("%nbmem why raw", 1),
    ],
)
def test_what_counts_as_a_use(later, cell):
    cells = ["raw = load()\ndef show(): return raw", "df = raw.copy()", later]

    assert last_uses(cells)["raw"].cell == cell
