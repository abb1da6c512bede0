"""nbmem yields to user code that takes its descriptors, its faulthandler, or an interrupt."""

import pytest

OPEN = "[n for n in map(int, os.listdir('/proc/self/fd')) if os.path.exists(f'/proc/self/fd/{n}')]"


def test_a_file_that_takes_over_our_descriptors_is_neither_written_nor_closed(start_notebook):
    notebook = start_notebook(load=False)
    notebook.run(f"import os; before = set({OPEN})")
    notebook.run("%load_ext nbmem")
    notebook.run(f"ours = set({OPEN}) - before")
    notebook.run("with open('mine', 'w') as file:\n    for n in ours: os.dup2(file.fileno(), n)")

    notebook.run("len(b'x' * (50 << 20))")
    ram = notebook.last_record()["ram"]
    stopped = notebook.run(
        "%%memwatch --limit 50MB\nrows = [b'x' * (n + 2**20) for n in range(900)]", check=False
    )
    notebook.run("%nbmem off")

    assert (notebook.folder / "mine").read_text() == ""
    assert set(notebook.evaluate("[os.readlink(f'/proc/self/fd/{n}')[-4:] for n in ours]")) == {
        "mine"
    }
    assert len(notebook.evaluate("list(ours)")) >= 4
    assert ram["peak_exact"] and ram["peak"] - ram["before"] > 45 << 20
    assert stopped.error == "GuardMemoryError"


@pytest.mark.parametrize("is_users", [True, False])
def test_turning_nbmem_off_disables_only_its_own_faulthandler(notebook, is_users):
    notebook.run("import faulthandler")
    if is_users:
        notebook.run("faulthandler.enable(open('crashes', 'w'))")

    notebook.run("%nbmem off")

    assert notebook.evaluate("faulthandler.is_enabled()") == is_users


def test_an_interrupt_that_lands_in_our_hook_stops_the_cell(notebook):
    notebook.run("""
        import signal, sys
        def interrupt_once(frame, event, argument):
            caller = frame.f_back.f_globals['__name__'] if frame.f_back else ''
            if caller.startswith('nbmem.') and frame.f_code.co_name == 'cell_id':
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        sys.setprofile(interrupt_once)
    """)

    assert notebook.run("has_run = True", check=False).error == "KeyboardInterrupt"

    assert notebook.run("'has_run' in globals()").result == "False"
    assert notebook.evaluate("len(nbmem.history())") == 3


def test_a_report_path_with_a_nul_gets_one_line(notebook):
    notebook.run("name = 'a' + chr(0) + '.json'")

    cell = notebook.run("%nbmem report {name}", check=False)

    assert "NUL" in cell.printed + cell.traceback
    assert "ValueError" not in cell.traceback
