"""Requests and restarts, made as VS Code's Jupyter extension makes them."""

import os
import signal

import pytest

from tests.rigs.notebook import wait_until

CELL = "vscode-notebook-cell:/home/me/train.ipynb#W{}sZmlsZQ%3D%3D"


def in_background(notebook, source):
    return notebook.run(source, store_history=False, allow_stdin=True)


@pytest.fixture(params=["its variable", "its cells' ids"])
def vscode(request, start_notebook):
    notebook = start_notebook(load=False)
    if request.param == "its variable":
        in_background(notebook, f"__vsc_ipynb_file__ = {str(notebook.folder / 'train.ipynb')!r}")
    notebook.run("%load_ext nbmem", cell_id=CELL.format(0))
    notebook.run("x = 1", cell_id=CELL.format(1))
    wait_until(lambda: notebook.journal("cell"))
    return notebook


def greeting_after(notebook, number):
    os.kill(notebook.pid, number)
    wait_until(lambda: not notebook.watchdogs())
    notebook.restart(now=True)
    return notebook.run("%load_ext nbmem", cell_id=CELL.format(0)).text


def test_its_own_requests_are_no_cells_and_its_restart_is_no_death(vscode):
    hidden = in_background(vscode, "table = b'x' * (200 << 20)")
    vscode.run("y = 2", cell_id=CELL.format(2))

    assert hidden.text == ""
    assert vscode.evaluate("[(r.execution_count, r.source) for r in nbmem.history()]") == [
        [2, "x = 1"],
        [3, "y = 2"],
    ]
    vscode.start("import time; time.sleep(60)", cell_id=CELL.format(3))
    wait_until(lambda: any("sleep" in cell["source"] for cell in vscode.journal("start")))
    assert greeting_after(vscode, signal.SIGTERM) == ""
    assert vscode.evaluate("nbmem.postmortem()") is None


def test_a_real_kill_is_still_reported(vscode):
    assert "was killed" in greeting_after(vscode, signal.SIGKILL)
