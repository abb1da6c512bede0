"""The one line under a cell that matters, and silence under the rest."""

import pytest

from nbmem.model.sizes import MIB


def test_an_ordinary_cell_gets_no_output(notebook):
    for source in ["x = 1", "small = b'x' * (30 << 20)", "len(b'x' * (150 << 20));", "del small"]:
        cell = notebook.run(source)
        assert not cell.of_type("display_data")
        assert not cell.printed


def test_a_cell_that_keeps_much_gets_one_line_and_a_button_that_works(notebook):
    notebook.run("import weakref\nclass Cycle: pass")

    cell = notebook.run("""
        import gc; gc.disable()
        lost = Cycle(); lost.self = lost; lost.data = b'x' * (150 << 20)
        witness = weakref.ref(lost)
    """)

    assert cell.text.splitlines() == ["nbmem: kept 150 MiB: `lost` · `%nbmem top`"]
    assert "150 MiB" in cell.html
    assert notebook.last_codes() == ["grew"]
    before = notebook.resident()
    notebook.press(cell, "Delete lost")
    assert notebook.evaluate("witness() is None")
    assert before - notebook.resident() > 135 * MIB


def test_imports_and_mapped_files_are_recorded_but_not_flagged(notebook):
    (notebook.folder / "heavy.py").write_text("table = b'x' * (150 << 20)")
    (notebook.folder / "heavier.py").write_text("table = b'x' * (200 << 20)")
    (notebook.folder / "data.bin").write_bytes(b"x" * (150 * MIB))

    assert not notebook.run("import heavy").text
    ram = notebook.last_record()["ram"]
    assert ram["after"] - ram["before"] >= ram["imports"] - MIB > 145 * MIB
    assert "kept 120 MiB: `own`" in notebook.run("import heavier\nown = b'x' * (120 << 20)").text
    assert not notebook.run("import numpy; m = numpy.memmap('data.bin'); total = m.sum()").text


def test_the_third_rerun_that_keeps_memory_is_flagged_edited_or_not(notebook):
    notebook.run("batches = []")
    for run in range(3):
        notebook.run(f"batches.append(b'{run}' * (12 << 20))", cell_id="leak")
        assert not notebook.last_codes()
        notebook.run("len(batches)")

    cell = notebook.run("batches.append(b'x' * (12 << 20))", cell_id="leak")

    assert notebook.last_codes() == ["grows-on-rerun"]
    assert "grows on each run: `batches`, now 4 items" in cell.text


@pytest.mark.parametrize(("share_freed", "codes"), [(0.99, []), (0, ["grows-on-rerun"])])
def test_native_growth_is_a_leak_unless_malloc_has_it_back(notebook, share_freed, codes):
    notebook.run("""
        import ctypes
        libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        def churn(size, share_freed):
            blocks, count = [], (24 << 20) // size
            for _ in range(count):  # Untouched blocks keep the freed ones too small to reuse.
                blocks.append(ctypes.memset(libc.malloc(size), 1, size))
                libc.malloc(size)
            for block in blocks[: int(count * share_freed)]:
                libc.free(ctypes.c_void_p(block))
    """)

    for run in range(4):
        notebook.run(f"churn({200_000 + run * 10_000}, {share_freed})", cell_id="step")
        ram = notebook.last_record()["ram"]
        assert ram["after"] - ram["before"] > 20 << 20

    assert notebook.last_codes() == codes


def test_without_ids_a_cell_is_known_by_its_source(notebook):
    notebook.run("batches = []")
    for _ in range(4):
        notebook.run("batches.append(b'x' * (12 << 20))")

    assert notebook.last_codes() == ["grows-on-rerun"]


def test_rebinding_or_deleting_between_runs_is_no_leak(notebook):
    notebook.run("import numpy as np")
    for source in ["a = np.ones(3 << 20)", "b = np.ones(8 << 20)", "c = list(range(10**6))"]:
        for _ in range(6):
            notebook.run(source, cell_id=source)
            assert "grows-on-rerun" not in notebook.last_codes()
    for _ in range(5):
        notebook.run("d = b'x' * (40 << 20)", cell_id="make")
        assert not notebook.last_codes()
        notebook.run("del d")


def test_flags_follow_the_real_limit(start_notebook):
    notebook = start_notebook(env={"MEM_LIMIT": str(1000 * MIB)})

    assert "kept 60 MiB" in notebook.run("a = b'x' * (60 << 20)").text
    assert "peaked at" in notebook.run("len(b'x' * (400 << 20))").text
    assert notebook.last_codes() == ["spiked"]
    assert "another run may not fit" in notebook.run("b = b'x' * (500 << 20)").text
    notebook.run("c = b'x' * (270 << 20)")
    assert "of 1000 MiB left" in notebook.run("d = b'x' * (35 << 20)").text
    assert "near-limit" in notebook.last_codes()
    assert not notebook.run("x = 1").text


def test_a_workers_spike_counts_against_the_limit(start_notebook):
    notebook = start_notebook(env={"MEM_LIMIT": str(1000 * MIB)})
    program = "import time; data = b'x' * (500 << 20); time.sleep(1)"

    cell = notebook.run(
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {program!r}]);"
    )

    assert notebook.last_codes() == ["spiked"]
    assert "MiB or more with workers" in cell.text


def test_reading_through_a_memory_map_is_no_spike(start_notebook):
    notebook = start_notebook(env={"MEM_LIMIT": str(1000 * MIB)})
    (notebook.folder / "data.bin").write_bytes(b"x" * (300 * MIB))

    cell = notebook.run(
        "import numpy, time; m = numpy.memmap('data.bin'); m.max(); time.sleep(0.3); del m"
    )

    assert notebook.last_record()["ram"]["peak"] > 300 * MIB
    assert not cell.text


def test_thresholds_are_settings(notebook):
    notebook.run("%config NbMem.grew_size = '20 MB'")
    assert "kept 40 MiB" in notebook.run("a = b'x' * (40 << 20)").text

    refused = notebook.run("%config NbMem.grew_size = 'plenty'", check=False)
    assert "'plenty' is not a size" in refused.printed + refused.traceback

    notebook.run("%config NbMem.show_flags = False")
    assert not notebook.run("b = b'x' * (40 << 20)").text
    assert notebook.last_codes() == ["grew"]
