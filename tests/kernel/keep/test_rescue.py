"""The rescue under `NbMem.ram_limit`, where no kill follows. tests/guest has the OOM killer."""

import os
import signal

from nbmem.model.sizes import MIB
from tests.rigs.notebook import wait_until


def fill_zeros_past_the_limit(notebook):
    notebook.run("import numpy as np; notes = alias = {'answer': 42}; rows = np.zeros(10**8)")
    notebook.run(f"%config NbMem.ram_limit = {notebook.resident() + 500 * MIB}")
    notebook.run("rows[:] = 1", check=False)


def test_a_halted_call_finishes_and_a_later_death_offers_what_was_saved(notebook):
    fill_zeros_past_the_limit(notebook)
    assert notebook.evaluate("float(rows.min())") == 1
    [saved] = wait_until(lambda: notebook.journal("saved"))
    assert saved["incomplete"] == ["rows"]

    os.kill(notebook.pid, signal.SIGKILL)
    wait_until(lambda: not notebook.watchdogs())
    notebook.restart(now=True)
    notebook.run("%load_ext nbmem")
    assert notebook.evaluate("'notes' in globals()") is False
    notebook.run("%nbmem restore")

    assert notebook.evaluate("[notes, alias is notes]") == [{"answer": 42}, True]


def test_the_setting_turns_it_off(notebook):
    notebook.run("%config NbMem.rescue = False")

    fill_zeros_past_the_limit(notebook)

    assert notebook.evaluate("float(rows.min())") == 1
    assert notebook.journal("saved") == []


def test_a_paused_thread_runs_on_to_release_a_lock_that_the_saving_needs(notebook):
    notebook.run("""
        import threading
        lock = threading.Lock()
        class Guarded:
            def __reduce__(self):
                with lock: return int, ()
        guarded = Guarded()
        import numpy as np; rows = np.zeros(10**8)
    """)
    notebook.run(f"%config NbMem.ram_limit = {notebook.resident() + 500 * MIB}")

    notebook.run("with lock: rows[:] = 1; abs(1)", check=False)

    [saved] = wait_until(lambda: notebook.journal("saved"))
    assert "guarded" in saved["names"]
