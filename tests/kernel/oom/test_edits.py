"""A remedy's `replaces` stands once in the cell `in_cell`, and putting `code` there cures."""

import pytest

SETUP = "import numpy as np\npred, y = np.ones((10**6, 1)), np.ones(10**6)"
CELLS = {
    "plain": ["error = pred - y"],
    "under magics": ["%%time\n\n!true\nerror = pred - y  # the residuals"],
    "on a loop's line": ["for n in range(2): error = pred - y"],
    "over indented lines": ["for n in range(2):\n\terror = np.abs(\n\t\tpred - y\n\t)"],
    "twice, and in a comment": [
        "# error = pred - y\nif False:\n    error = pred - y\nelse:\n    error = pred - y"
    ],
    "in an earlier cell": [
        "def score():\n    error = pred - y\n    return error",
        "def other():\n    print()\n    error = pred - y",
        "error = score()",
    ],
}


@pytest.mark.parametrize("cells", CELLS.values(), ids=CELLS)
def test_the_edit_cures_the_error(notebook, cells):
    pytest.importorskip("numpy")
    notebook.run(SETUP)
    ran = [notebook.run(source, check=False) for source in cells]
    sources = {cell.reply["execution_count"]: s for cell, s in zip(ran, cells, strict=True)}
    remedy = notebook.last_finding("accidental-broadcast")["remedies"][0]
    source = sources[remedy["in_cell"]]

    assert source.count(remedy["replaces"]) == 1
    notebook.run(source.replace(remedy["replaces"], remedy["code"]))
    if source != cells[-1]:
        notebook.run(cells[-1])

    assert notebook.evaluate("error.shape") == [10**6]
