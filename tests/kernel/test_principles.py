"""The notebook behaves as it would without nbmem, whatever goes wrong in nbmem."""

import os
import signal
import stat

import psutil
import pytest

from nbmem.journal.reader import read_entries
from nbmem.model.sizes import MIB
from tests.rigs.notebook import wait_until

TRACES = """[
    [len(get_ipython().events.callbacks[name]) for name in ('pre_run_cell', 'post_run_cell')],
    len(get_ipython().input_transformers_cleanup),
    [type(finder).__name__ for finder in __import__('sys').meta_path].count('ImportWatch'),
    [get_ipython().find_magic(name) is not None for name in ('nbmem', 'memwatch')],
    str(__import__('signal').getsignal(23))[:13],
    __import__('faulthandler').is_enabled(),
]"""


def entries(notebook, kind):
    journals = sorted(notebook.journals.glob("*.jsonl"))
    return [entry.data for path in journals for entry in read_entries(path) if entry.kind == kind]


def test_tracking_imports_no_framework_and_runs_no_collection(notebook):
    notebook.run(
        "import gc, sys; gc.disable(); runs = []; gc.callbacks.append(lambda *a: runs.append(a))"
    )
    for source in ["big = b'x' * (150 << 20)", "%%memwatch\npass", "%nbmem", "%nbmem history"]:
        notebook.run(source)

    assert not notebook.evaluate("runs")
    libraries = {"torch", "tensorflow", "jax", "cupy", "numpy", "pandas", "pyarrow", "pynvml"}
    assert not libraries & set(notebook.evaluate("list(sys.modules)"))


def test_nothing_of_the_users_is_kept_alive_or_called(notebook):
    notebook.run("""
        import gc, weakref
        gc.disable()
        calls = []
        class Spy:
            def __init__(self): self.data = b'x' * (150 << 20)
            def __getattr__(self, name): calls.append(name); raise AttributeError(name)
            def __repr__(self): calls.append('repr'); return ''
            def __sizeof__(self): calls.append('sizeof'); return 0
    """)
    for magic in ("", "%%memwatch\n"):
        assert "kept" in notebook.run(f"{magic}spy = Spy(); witness = weakref.ref(spy)").text
        notebook.run("del spy")
        assert notebook.evaluate("witness() is None")
    assert not notebook.evaluate("calls")


@pytest.mark.faults
@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_probe_that_raises_is_reported_once_and_the_rest_goes_on(start_notebook, debug):
    notebook = start_notebook(env={"NBMEM_DEBUG": debug})
    broken = """
        import sys, types
        torch = sys.modules['torch'] = types.ModuleType('torch')
        torch.cuda = types.SimpleNamespace(is_initialized=lambda: 1 / 0)
    """
    first = notebook.run(broken, check=False)

    assert first.ok
    assert first.printed.count("nbmem hit a fault while reading torch's counters") == 1
    assert ("Traceback (most recent call last)" in first.printed) == (debug == "1")
    assert "kept 150 MiB" in notebook.run("big = b'x' * (150 << 20)").text
    [journal] = notebook.journals.glob("*.jsonl")
    wait_until(lambda: "ZeroDivisionError" in journal.read_text())
    assert "in <lambda>" in journal.read_text()


@pytest.mark.faults
def test_an_unwritable_journal_is_reported_once(start_notebook, tmp_path):
    (tmp_path / "file").touch()
    notebook = start_notebook(env={"NBMEM_DIR": str(tmp_path / "file" / "journals")})

    cells = [notebook.run("import time; time.sleep(0.2)", check=False) for _ in range(6)]

    assert all(cell.ok for cell in cells)
    assert "".join(cell.printed for cell in cells).count("writing its journal") == 1
    assert "kept 150 MiB" in notebook.run("big = b'x' * (150 << 20)").text


def test_a_hung_disk_holds_up_nothing(notebook):
    journal = wait_until(lambda: list(notebook.journals.glob("*.jsonl")))[0]
    hung = journal.with_name("hung")
    os.mkfifo(hung)
    hung.replace(journal)  # opening or reading it blocks for ever

    for _ in range(3):
        notebook.run("import time; time.sleep(0.1)")

    assert notebook.evaluate("nbmem.status().ram.workers") == 0


def test_a_killed_watchdog_is_restarted_and_goes_on_in_the_same_journal(notebook):
    notebook.run("first = 1")
    wait_until(lambda: entries(notebook, "cell"))
    [killed] = notebook.watchdogs()
    killed.kill()
    wait_until(lambda: not notebook.watchdogs())

    assert not notebook.run("second = 2").printed

    wait_until(lambda: len(entries(notebook, "cell")) == 2)
    assert len(notebook.watchdogs()) == len(list(notebook.journals.iterdir())) == 1


def test_a_frozen_watchdog_leaves_cells_running_and_its_figures_unknown(notebook):
    notebook.run("import time")
    [watchdog] = notebook.watchdogs()
    watchdog.suspend()
    try:
        for _ in range(3):
            notebook.run("time.sleep(0.05); len(b'x' * (60 << 20))")
        record = notebook.last_record()
    finally:
        watchdog.resume()

    assert record["tree_peak"] is None
    assert record["ram"]["peak"] - record["ram"]["before"] == pytest.approx(60 * MIB, abs=3 * MIB)


def test_the_journal_is_its_owners_alone(notebook):
    journal = wait_until(lambda: list(notebook.journals.glob("*.jsonl")))[0]

    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    assert stat.S_IMODE(notebook.journals.stat().st_mode) == 0o700


def test_the_watchdog_is_no_child_and_ends_with_the_kernel(notebook):
    [watchdog] = wait_until(notebook.watchdogs)
    assert not psutil.Process(notebook.pid).children()
    notebook.manager.interrupt_kernel()
    assert notebook.evaluate("nbmem.status().ram.workers") == 0
    assert notebook.watchdogs() == [watchdog]

    os.kill(notebook.pid, signal.SIGKILL)

    wait_until(lambda: not notebook.watchdogs())


def test_unloading_and_reloading_leave_nothing_doubled_or_behind(start_notebook):
    notebook = start_notebook(load=False)
    bare = notebook.evaluate(TRACES)
    notebook.run("%load_ext nbmem")
    notebook.run("pass")
    loaded, descriptors = notebook.evaluate(TRACES), psutil.Process(notebook.pid).num_fds()

    for _ in range(3):
        notebook.run("%reload_ext nbmem")

    assert notebook.run("big = b'x' * (150 << 20)").text.count("kept") == 1
    assert notebook.evaluate(TRACES) == loaded != bare
    assert psutil.Process(notebook.pid).num_fds() == descriptors
    assert len(notebook.watchdogs()) == 1

    notebook.run("%unload_ext nbmem")

    assert notebook.evaluate(TRACES) == bare
    wait_until(lambda: not notebook.watchdogs())
    assert not notebook.run("bigger = b'x' * (150 << 20)").text


def test_a_forked_child_does_not_speak_for_the_kernel(notebook):
    notebook.run("""
        import os, nbmem
        if (child := os.fork()) == 0:
            with nbmem.watch() as w:
                data = b'x' * (70 << 20)
            os._exit(w.record.ram.growth >> 20)
        grown = os.waitstatus_to_exitcode(os.wait()[1])
    """)

    assert notebook.evaluate("grown") == pytest.approx(70, abs=3)
    assert notebook.last_record()["ram"]["peak"] - notebook.last_record()["ram"]["before"] < 5 * MIB
    wait_until(lambda: entries(notebook, "cell"))
    assert len(notebook.watchdogs()) == len(entries(notebook, "header")) == 1
